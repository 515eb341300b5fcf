"""The back end for several hosts. The server's lock manager keeps the order and frees the dead."""

from __future__ import annotations

import itertools
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .. import _deadlock
from .._errors import DeadlockError, QueueFull, SerialJobsError, SetupError, TurnLost
from .._identity import birth
from .._messages import cancelled, log, name_key, queue_full
from .._model import MAX_JOBS, Digest, Key, Obstacle, Record, Ref, Ticket, is_inherited
from . import board
from .line import Line, Place, statement, wake
from .sessions import APPLICATION, Broken, Session, Sessions, close, drop_inherited

T = TypeVar("T")

_ANNOUNCING = board.key_lock(Key("\0announcing").digest)  # one process at a time looks for a cycle


class PostgresBackend:
    remote = True

    def __init__(self, url: str) -> None:
        self.pid = os.getpid()
        self.host: str | None = socket.gethostname()
        self.sessions = Sessions(url)
        self.process = int.from_bytes(os.urandom(8))
        self.birth = birth()
        self.ids = itertools.count((1 << 40) + self.process % (1 << 49))
        self.tickets: set[Ticket] = set()
        self.lock = threading.RLock()
        self.lines: dict[object, Line] = {}
        self.by_id: dict[int, Ticket] = {}

    def location(self) -> str:
        return self.sessions.location()

    # Joining and looking

    def advance(self, ticket: Ticket) -> float | None:
        if ticket.private is None:
            self._enrol(ticket)
        if ticket.on_loop and sys.modules["asyncio"]._get_running_loop():
            return 0.0  # it has its place in this process; the rest is for a worker thread
        if ticket.target and (own := self.by_id.get(ticket.target.id)):
            own.private.watchers.add(ticket)
            ticket.behind = True
            return math.inf if own.id in self.by_id else None
        place: Place = ticket.private
        with place.using:
            if ticket.leaving:  # its task was cancelled meanwhile
                return math.inf
            if ticket.target and not place.admitted and ticket.behind:  # the job of our own has ended
                return None
            if not (place.admitted or place.granted or place.cancelled):
                self._admit(ticket, place)
            if place.failure:
                raise place.failure
            if place.cancelled or (ticket.earlier and self._earlier_stopped(ticket)):
                raise cancelled(ticket, self.obstacle(ticket))
            if not place.granted:
                return math.inf
            if place.admitted and not ticket.target:
                self._on_session(ticket, Session.check)
                if ticket.lost:
                    raise self.sessions.failure("the connection ended as the turn came")
            ticket.started_at = ticket.started_at or time.time()
            return None

    def _enrol(self, ticket: Ticket) -> None:
        if len(self.tickets) >= MAX_JOBS:
            raise QueueFull(f"no room for a job on {name_key(ticket)}: {MAX_JOBS:,} jobs are live already")
        with self.lock:
            self.tickets.add(ticket)
            ticket.id, ticket.queued_at = next(self.ids), time.time()
            name = _line_name(ticket)
            line = self.lines.get(name) or self.lines.setdefault(
                name, Line(self.sessions, self.process, self.lock)
            )
            ticket.private = Place(line, partial(self._label, ticket))
            line.waiting[ticket] = None
            if not ticket.target:
                self.by_id[ticket.id] = ticket

    def _label(self, ticket: Ticket) -> str:
        place = ticket.private
        return (
            ""
            if ticket.target
            else board.job_label(ticket, self.process, self.birth, place.message, place.progress)
        )

    def _admit(self, ticket: Ticket, place: Place) -> None:
        line = place.line
        if ticket.target:
            self._require_listed(ticket.target)
        if line.first() is ticket:
            place.session, [row] = self.sessions.take(statement(ticket, wait=False), place.label())
            ticket.slot = board.ON_SERVER
            if row[-1] == b"t":
                line.grant(ticket)
                if line.waiting:
                    line.nudge()
                return
        if ticket.max_waiting is not None:
            ahead = self._ahead_of(ticket)
            if not ticket.max_waiting or sum(1 + job.unlisted for job in ahead) > ticket.max_waiting:
                raise queue_full(ticket, _obstacle(ahead))
        if place.session:
            try:
                place.session.send(statement(ticket, wait=True))
            except Broken as error:
                raise self.sessions.failure(error) from None
        place.admitted = ticket.behind = True
        line.nudge()

    def _earlier_stopped(self, ticket: Ticket) -> bool:
        stopped = any([self.cancel_requested(earlier.ref()) for earlier in ticket.earlier])  # noqa: C419
        if any(earlier.lost for earlier in ticket.earlier):
            raise self.sessions.failure("the connection for an earlier key ended during the wait")
        return stopped

    def listen(self, ticket: Ticket, seconds: float) -> bool:
        return False

    # Leaving

    def leave(self, ticket: Ticket) -> None:
        place = ticket.private
        if isinstance(place, Session):  # a notice
            ticket.private = None
            with suppress(Broken):
                self.sessions.give_back(place)
        elif place and ticket in self.tickets:
            with place.using:
                if place.line.remove(ticket) and place.session:
                    self._release(ticket, place.session)
                with self.lock:
                    self.by_id.pop(ticket.id, None)
                    name = _line_name(ticket)
                    line: Line = place.line
                    if self.lines.get(name) is line and not (line.holder or line.waiting):
                        del self.lines[name]
            for watcher in list(place.watchers):
                wake(watcher)
            if ticket.target and (own := self.by_id.get(ticket.target.id)):
                own.private.watchers.discard(ticket)
        self.tickets.discard(ticket)

    def _release(self, ticket: Ticket, session: Session) -> None:
        try:
            ticket.private.session = None
            if ticket.lost or (session.busy and not ticket.private.granted):
                close(session)
            else:
                self.sessions.give_back(session)
        except Broken as error:
            self._lose(ticket, error)
        except BaseException:
            close(session)
            raise

    def _lose(self, ticket: Ticket, error: Broken) -> None:
        if ticket.started_at and not ticket.target and not ticket.lost:
            ticket.lost = (
                f"job {ticket.id} lost its turn on {name_key(ticket)}, so another job may have run "
                f"beside it: the connection to {self.location()} ended ({error})"
            )
            log.warning("%s", ticket.lost)

    def _on_session(self, ticket: Ticket, action: Callable[[Session], T]) -> T | None:
        """Use the session of a job that has the turn. None if it has no such session any more."""
        place: Place = ticket.private
        with place.using:
            session = place.session
            if session is None or not place.granted or ticket.lost:
                return None
            try:
                result = action(session)
            except Broken as error:
                ticket.started_at = ticket.started_at or time.time()
                self._lose(ticket, error)
                return None
            place.cancelled = place.cancelled or b"%d" % ticket.id in session.cancelled
            return result

    def lifelines(self, ticket: Ticket) -> list[int]:
        return [ticket.private.session.socket]

    def close(self) -> None:
        if is_inherited(self):
            drop_inherited()
        else:
            self.sessions.close()

    # Deadlocks. The server finds none of ours, because each key has a session of its own.

    def announce(self, notices: list[Ticket], holders: Sequence[Ref], target: Ref) -> bool:
        session, [[locked]] = self.sessions.take(f"select pg_try_advisory_lock({_ANNOUNCING})")
        notice = self._notice(notices, session)
        if locked != b"t":
            self.leave(notices.pop())
            return False
        try:
            self._check(holders, target)
        except DeadlockError:
            time.sleep(0.05)  # an edge outlives its wait by a round trip, so a true cycle must last
            self._check(holders, target)
        size = board.HOLDERS_PER_LABEL
        for start in range(size, len(holders), size):
            label = board.edges_label(holders[start : start + size], target)
            self._notice(notices, self.sessions.take("select", label)[0])
        session.label = board.edges_label(holders[:size], target)
        try:
            notice.private.ask("select pg_advisory_unlock_all()")
        except Broken as error:
            raise self.sessions.failure(error) from None
        return True

    def _notice(self, notices: list[Ticket], session: Session) -> Ticket:
        notice = Ticket(self, Key("(a wait)"), b"", "")
        notice.private = session
        notices.append(notice)
        return notice

    def _check(self, holders: Sequence[Ref], target: Ref) -> None:
        reading = self._read()
        jobs = {job.ref.id: job for job in self._merge(reading, None)}
        rank = {job: position for position, job in enumerate(jobs)}

        def edges(key: Digest) -> list[_deadlock.Edge]:
            return [
                (jobs[holder].ref, awaited)
                for holder, awaited in reading.edges
                if holder in jobs and jobs[holder].ref.digest == key
            ]

        def delays(one: Ref, other: Ref) -> bool:
            unlisted = math.inf if other.slot != board.ON_SERVER else -1  # it waits inside its own process
            return one.id in rank and rank[one.id] <= rank.get(other.id, unlisted)

        if target.id in jobs:
            _deadlock.check(holders, target, edges, delays, lambda job: jobs[job.id])

    # Looking on

    def jobs(self, key: Key | None) -> list[Record]:
        return self._merge(self._read(), key)

    def _read(self) -> board.Board:
        for _ in range(3):
            reading = board.Board(self.sessions.ask(board.SURVEY))
            if not reading.torn:
                break
        return reading

    def _merge(self, reading: board.Board, key: Key | None) -> list[Record]:
        """Other processes' jobs as the server has them, and all of our own."""
        since = {entry.record.ref.id: entry.since for entry in reading.entries}
        ranked = []
        for entry in reading.entries:
            job = entry.record
            if entry.process != self.process and (key is None or job.ref.digest[0] == key.digest[0]):
                unlisted = 0 if job.started_at else reading.tallies.get((job.ref.digest[0], entry.process), 0)
                ranked.append((entry.since, job._replace(unlisted=unlisted)))
        with self.lock:
            lines = list(self.lines.values()) if key is None else [self.lines.get(key.digest)]
            own = [ticket for line in lines if line for ticket in (line.holder, *line.waiting) if ticket]
        for ticket in own:
            if not ticket.target and not ticket.lost:
                rank = -math.inf if ticket.private.granted else since.get(ticket.id, math.inf)
                ranked.append((rank, self.refresh(ticket)))
        ranked.sort(
            key=lambda pair: (pair[1].key, pair[1].ref.digest[0], pair[0]) if key is None else pair[:1]
        )
        return [job for _, job in ranked]

    def _ahead_of(self, ticket: Ticket) -> list[Record]:
        jobs = self.jobs(ticket.key)
        return list(itertools.takewhile(lambda job: job.ref.id != ticket.id, jobs))

    def obstacle(self, ticket: Ticket) -> Obstacle:
        try:
            if ticket.target:
                return _obstacle([job for job in self.jobs(None) if job.ref.id == ticket.target.id])
            return _obstacle(self._ahead_of(ticket))
        except SetupError as error:
            return Obstacle(None, note=str(error))

    def refresh(self, ticket: Ticket) -> Record:
        place: Place = ticket.private
        return ticket.record()._replace(
            progress=place.progress, message=place.message.decode() or None, birth=self.birth
        )

    def cancel(self, job: Ref) -> bool:
        if ticket := self.by_id.get(job.id):
            ticket.private.cancelled = True
            later = list(self.by_id.values()) if ticket.private.granted else [ticket]
            for other in later:
                if other is ticket or ticket in other.earlier:
                    wake(other)
            return True
        self._require_listed(job)
        # The notification says which job is meant, and is all that a running one gets.
        its = board.session_of(job.id)
        if not self.sessions.ask(
            f"select pg_notify('{APPLICATION}_' || pid, '{job.id}') from ({its}) as its"
        ):
            return False
        self.sessions.ask(f"select pg_cancel_backend(pid) from pg_locks where not granted and pid in ({its})")
        return True

    def cancel_requested(self, job: Ref) -> bool:
        ticket = self._own(job, "read cancel_requested of")
        if ticket is None:
            return False
        self._on_session(ticket, Session.check)
        return bool(ticket.private.cancelled or ticket.lost)

    def report(self, job: Ref, message: bytes, progress: float | None) -> None:
        def relabel(session: Session) -> None:
            session.label = place.label()
            session.ask("select")

        if ticket := self._own(job, "report on"):
            place: Place = ticket.private
            place.message, place.progress = message, progress
            self._on_session(ticket, relabel)

    def fencing_token(self, job: Ref) -> int | None:
        def draw(session: Session) -> int:
            # The message makes the commit durable. Without it, the number could come again after a crash.
            session.label = place.label()
            rows = session.ask(
                f"select pg_current_xact_id(), pg_logical_emit_message(true, '{APPLICATION}', '')"
            )
            return int(rows[0][0] or 0)

        ticket = self._own(job, "read the fencing_token of")
        if ticket is None or not ticket.started_at:
            raise SerialJobsError(f"job {job.id} has a fencing_token only while it runs")
        place: Place = ticket.private
        place.token = place.token or self._on_session(ticket, draw)
        if place.token is None:
            raise TurnLost(ticket.lost or f"job {job.id} has ended")
        return place.token

    def _own(self, job: Ref, action: str) -> Ticket | None:
        """None if the job is over."""
        ticket = self.by_id.get(job.id)
        if ticket is None and not self._is_ours(job) and self.sessions.ask(board.session_of(job.id)):
            raise SerialJobsError(f"on PostgreSQL, only its own process can {action} job {job.id}")
        return ticket

    def _is_ours(self, job: Ref) -> bool:
        return 0 <= job.id - (1 << 40) - self.process % (1 << 49) < 1 << 34

    def _require_listed(self, job: Ref) -> None:
        if (
            job.slot != board.ON_SERVER
            and not self._is_ours(job)
            and not self.sessions.ask(board.session_of(job.id))
        ):
            raise SerialJobsError(
                f"job {job.id} is over, or waits inside its own process, where no other can reach it"
            )


def _line_name(ticket: Ticket) -> object:
    return ticket.target.id if ticket.target else ticket.key.digest


def _obstacle(ahead: list[Record]) -> Obstacle:
    return Obstacle(ahead[0], len(ahead) - 1) if ahead else Obstacle(None)
