"""One key's jobs in this process.

The running job has a session, and so has the first waiting one, which stands in the server's queue. The
others wait here in order, and each goes to the server when the one before it starts. The server's lock
alone gives a turn. Watches on one job's end form a line in the same way.
"""

from __future__ import annotations

import itertools
import os
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from .._errors import SetupError
from .._identity import birth
from .._locks import yielding_lock
from .._model import Record, Ticket
from . import board
from .pool import Lease, Pool, is_reentered
from .session import Broken, Interrupted, Rows, Session

_CONFIRM_WITHIN = 5.0  # seconds


class Line:
    def __init__(self) -> None:
        self.holder: Place | None = None
        self.waiting: OrderedDict[Place, None] = OrderedDict()
        self.counted = False  # the bulletin has had to count its waiters


class Place:
    """The back end's own part of a ticket."""

    line = Line()  # until it is enrolled, one that stays empty
    admitted = False  # it has found the key taken, and may wait
    standing = False  # its session has asked to wait at the server
    unconfirmed = False  # and has not been seen waiting there yet
    locked = False  # the server has granted the lock
    refused_at = 0.0  # when it first found no session to be had
    severed = False
    cancelled = False
    failure: str | None = None
    follower: Place | None = None  # the latest key of the same call
    message = b""
    progress: float | None = None
    token: int | None = None

    def __init__(self, ticket: Ticket, lines: Lines) -> None:
        self.ticket = ticket
        self.lines = lines
        self.lease = Lease(lines.pool)
        self.using = yielding_lock()  # held by whoever touches the lease

    def wake(self) -> None:
        if wake := self.ticket.wake:
            wake()

    def record(self) -> Record:
        message = self.message.decode() or None
        return self.ticket.record()._replace(progress=self.progress, message=message, birth=self.lines.birth)

    def label(self) -> str:
        return board.job_label(self.ticket, self.lines.birth, self.message, self.progress)

    def _request(self, manner: str) -> str:
        ticket = self.ticket
        if ticket.target:  # a watch asks for its target's id, and lets go again at once
            return f"select pg_{manner}advisory_xact_lock_shared({board.id_lock(ticket.target.id)})"
        return (
            f"{self.label()}select pg_advisory_lock({board.id_lock(ticket.id)}), "
            f"pg_{manner}advisory_lock({board.key_lock(ticket.key.digest)})"
        )

    def try_lock(self) -> None:
        [row] = self.lease.take(self._request("try_"))
        self.ticket.slot = board.ON_SERVER
        self.locked = row[-1] == b"t"

    def stand(self) -> None:
        """Join the server's queue, after `try_lock`."""
        try:
            self._session().send(self._request(""))
        except Broken as error:
            raise self._ended(error) from None
        self.standing = self.unconfirmed = True

    def step_forward(self) -> None:
        """Go to the server, if it is this place's time to."""
        if self.admitted and not (self.standing or self.locked) and self.lines.first(self.line) is self:
            self.try_lock()
            if not self.locked:
                self.stand()

    def confirm(self, ask: Callable[[str], Rows]) -> None:
        """Return once the server has acted on `stand`, so that whoever joins later is behind."""
        deadline = time.monotonic() + _CONFIRM_WITHIN
        while self.unconfirmed and not (self.locked or self.cancelled) and time.monotonic() < deadline:
            self.unconfirmed = ask(f"select pg_blocking_pids({self._session().pid})") == [[b"{}"]]
            self.hear()

    def hear(self) -> None:
        """Take in what the server has said during the wait."""
        session = self._session()
        try:
            session.check()
            try:
                rows = None if self.locked else session.receive()
            except Interrupted:
                rows = session.ask("select")  # brings the notification that tells which job was meant
        except Broken as error:
            raise self._ended(error) from None
        if self.is_cancelled() or rows is None:
            return
        if rows and rows[0]:  # only the request's own answer has a column
            self.locked = True
        else:
            self.stand()

    def is_cancelled(self) -> bool:
        if (session := self.lease.session) and b"%d" % self.ticket.id in session.cancelled:
            self.cancel()
        return self.cancelled

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            if self.follower:
                self.follower.wake()

    def _session(self) -> Session:
        if session := self.lease.session:
            return session
        raise self._ended("it was closed")

    def _ended(self, cause: object) -> SetupError:
        return self.lines.pool.server.failure(f"the connection ended during the wait: {cause}")


class Lines:
    """All of this process's places."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.birth = birth()
        self.lock = yielding_lock()  # for what follows, and the lines; never held while the server is asked
        self.lines: dict[object, Line] = {}
        self.places: dict[int, Place] = {}  # by id
        # Hosts cannot agree on a counter, so each process has a random range. Ids stay exact in JSON.
        self.first_id = self.last_id = (1 << 40) + int.from_bytes(os.urandom(8)) % (1 << 52)
        self.ids = itertools.count(self.first_id)

    def is_ours(self, job: int) -> bool:
        return self.first_id <= job <= self.last_id

    def enrol(self, place: Place) -> None:
        ticket = place.ticket
        with self.lock:
            ticket.id, ticket.queued_at = next(self.ids), time.time()
            self.last_id = max(self.last_id, ticket.id)
            self.places[ticket.id] = place
            place.line = line = self.lines.setdefault(_name(ticket), Line())
            line.waiting[place] = None

    def first(self, line: Line) -> Place | None:
        with self.lock:
            return next(iter(line.waiting), None)

    def members(self, name: object) -> list[Place]:
        """The holder, then the waiting. The name is a key's digest, or the id of a job that is watched."""
        with self.lock:
            line = self.lines.get(name) or Line()
            return [line.holder, *line.waiting] if line.holder else list(line.waiting)

    def start(self, place: Place) -> bool:
        """Make it the holder. Not beside one that has lost its lock, and that still runs."""
        with self.lock:
            line = place.line
            if line.holder in (None, place):
                line.holder = place
                line.waiting.pop(place, None)
            return line.holder is place

    def step_out(self, place: Place) -> None:
        with self.lock:
            place.line.waiting.pop(place, None)

    def bring_up_successor(self, place: Place) -> None:
        """Before a place leaves. Otherwise other hosts could see an empty queue between two of our jobs."""
        if (first := self.first(place.line)) and not is_reentered(first.using):
            with first.using:
                with suppress(SetupError, Broken):  # whoever owns that session will find the same
                    if not first.ticket.leaving:
                        first.step_forward()
                        if place.locked and not place.ticket.lost and (session := place.lease.session):
                            first.confirm(lambda statement: session.ask(place.label() + statement))
                if first.ticket.leaving:  # a signal handler withdrew it in the meantime
                    first.lease.give_back()

    def remove(self, place: Place) -> None:
        with self.lock:
            name = _name(place.ticket)
            if place.line.holder is place:
                place.line.holder = None
            if (line := self.lines.get(name)) and not (line.holder or line.waiting):
                self.lines.pop(name, None)
            self.places.pop(place.ticket.id, None)


def _name(ticket: Ticket) -> object:
    return ticket.target.id if ticket.target else ticket.key.digest
