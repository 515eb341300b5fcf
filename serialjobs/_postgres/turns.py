"""A ticket's way: joining, waiting, holding and leaving."""

from __future__ import annotations

import math
import sys
import time
from contextlib import suppress

from .._errors import SerialJobsError, SetupError
from .._messages import cancelled, log, name_key, queue_full, too_many_jobs
from .._model import MAX_JOBS, Obstacle, Ref, Ticket
from . import board
from .bulletin import Bulletin
from .line import Lines, Place
from .pool import Pool, is_reentered
from .sentry import Sentry
from .session import Broken, Rows
from .survey import Survey

_UNWATCHED = 0.05  # seconds between two looks, where the sentry cannot work
_FOR_A_SESSION = 2.0  # seconds that an admitted job tries for one of ours, when the server refuses more


class Turns:
    def __init__(self, url: str) -> None:
        self.tickets: set[Ticket] = set()
        self.pool = Pool(url)
        self.lines = Lines(self.pool)
        self.sentry = Sentry()
        self.bulletin = Bulletin(self.lines)
        self.survey = Survey(self.lines)

    def location(self) -> str:
        return self.pool.server.location()

    def advance(self, ticket: Ticket) -> float | None:
        if ticket.private is None:
            place = Place(ticket, self.lines)
            ticket.private = ticket.private or place  # a signal handler may have come first
        place = ticket.private
        if is_reentered(place.using):
            return math.inf
        on_loop = ticket.on_loop and sys.modules["asyncio"]._get_running_loop()
        if on_loop and ticket.id:
            return 0.0
        with place.using:
            if ticket.leaving:  # its task was cancelled meanwhile
                return math.inf
            if not ticket.id:
                self._enrol(place)
            if on_loop:
                return 0.0  # it has its place in this process; the rest is for a worker thread
            if ticket.started_at:
                return None
            if ticket.target and self.lines.is_ours(ticket.target.id):
                ticket.behind = True
                return math.inf if ticket.target.id in self.lines.places else None
            if place.admitted:
                self._look(place)
            elif not (place.locked or place.cancelled):
                self._admit(place)
            if ticket.earlier:
                self._check_earlier(place)
            if place.cancelled:
                raise cancelled(ticket, self.obstacle(ticket))
            if not (place.locked and self.lines.start(place)):
                return self._sleep(place)
            ticket.started_at = time.time()
        self._line_moved(place)
        return None

    def _enrol(self, place: Place) -> None:
        ticket = place.ticket
        if len(self.tickets) >= MAX_JOBS:
            raise too_many_jobs(ticket)
        self.tickets.add(ticket)
        self.lines.enrol(place)
        for earlier in ticket.earlier:
            earlier.private.follower = place

    def _admit(self, place: Place) -> None:
        ticket, limit = place.ticket, place.ticket.max_waiting
        if ticket.target:
            self._require_listed(ticket.target)
        if is_first := self.lines.first(place.line) is place:
            place.try_lock()
            if place.locked and not place.line.holder:
                return

        def join() -> None:
            if is_first and not place.locked:
                place.stand()
            elif not is_first:
                place.line.counted = True
            place.admitted = ticket.behind = True

        def join_if_room() -> None:
            assert limit is not None
            obstacle = self.survey.obstacle(place)
            if not limit or obstacle.others >= limit:
                self.lines.step_out(place)  # before anybody else counts it
                raise queue_full(ticket, obstacle)
            join()
            if is_first:
                place.confirm(self.pool.ask)
            else:
                self.bulletin.publish()

        if limit is None:
            join()
        elif limit:
            self.pool.exclusively(board.gate_lock(ticket.key.digest), join_if_room)
        else:
            join_if_room()
        if not is_first:
            self.bulletin.publish_soon()
            self._look(place)

    def _require_listed(self, job: Ref) -> None:
        if job.slot != board.ON_SERVER and not self.pool.ask(board.session_of(job.id)):
            raise SerialJobsError(
                f"job {job.id} is over, or waits inside its own process, where no other can reach it"
            )

    def _look(self, place: Place) -> None:
        ticket = place.ticket
        if place.failure:
            raise SetupError(place.failure)
        if place.standing or place.locked:
            place.hear()
            if not (ticket.blocking or ticket.on_loop):  # `submit` returns only with its place taken
                with suppress(SetupError):  # no second session to be had
                    place.confirm(self.pool.ask)
            return
        try:
            place.step_forward()
        except SetupError as error:
            place.lease.discard()
            if place.line.holder:  # whose session may do, once it has left
                return
            place.refused_at = place.refused_at or time.monotonic()
            if self.pool.sessions and time.monotonic() - place.refused_at < _FOR_A_SESSION:
                return  # the session of the job before it is free, or will be in a moment
            for other in self.lines.members(ticket.key.digest):  # each would take as long to find the same
                if other.admitted and other is not place and not ticket.target:
                    other.failure = str(error)
                    other.wake()
            raise

    def _check_earlier(self, place: Place) -> None:
        for earlier in place.ticket.earlier:
            self._ask_holder(earlier.private)
            if earlier.lost:
                raise self.pool.server.failure(
                    f"the connection for {name_key(earlier)} ended during the wait"
                )
            if earlier.private.cancelled:
                place.cancelled = True

    def _sleep(self, place: Place) -> float:
        leases = [place.lease, *(earlier.private.lease for earlier in place.ticket.earlier)]
        sockets = [session.socket for lease in leases if (session := lease.session)]
        if place.refused_at and not place.lease.session:
            return _UNWATCHED
        return math.inf if not sockets or self.sentry.watch(place, sockets) else _UNWATCHED

    def obstacle(self, ticket: Ticket) -> Obstacle:
        try:
            return self.survey.obstacle(ticket.private)
        except SetupError as error:
            return Obstacle(None, note=str(error))

    def _ask_holder(self, place: Place, statement: str | None = None) -> Rows:
        """Take in the news for a job that has the turn, and run the statement on its session."""
        rows: Rows = []
        if not place.ticket.started_at or is_reentered(place.using):
            return rows
        with place.using:
            if (session := place.lease.session) and not place.ticket.lost:
                try:
                    if statement:
                        rows = session.ask(place.label() + statement)
                    session.check()
                except Broken as error:
                    self._lose(place, error)
                place.is_cancelled()
        return rows

    def _lose(self, place: Place, error: Broken) -> None:
        ticket = place.ticket
        if ticket.started_at and not (ticket.target or ticket.lost or place.severed):
            ticket.lost = (
                f"job {ticket.id} lost its turn on {name_key(ticket)}, so another job may have run "
                f"beside it: the connection to {self.location()} ended ({error})"
            )
            log.warning("%s", ticket.lost)

    def leave(self, ticket: Ticket) -> None:
        place: Place | None = ticket.private
        if place is None:
            return
        if is_reentered(place.using):  # the interrupted code may be in the middle of a statement
            place.severed = True
            self.lines.step_out(place)
            if session := place.lease.session:
                session.sever()
        else:
            with place.using:
                self._release(place)
        self.lines.remove(place)
        self._line_moved(place)
        if ticket.id in self.lines.lines:
            for watch in self.lines.members(ticket.id):
                watch.wake()
        self.tickets.discard(ticket)

    def _release(self, place: Place) -> None:
        self.lines.step_out(place)
        if place.line.waiting:
            self.lines.bring_up_successor(place)
        if place.ticket.lost:
            place.lease.discard()
        elif error := place.lease.give_back():
            self._lose(place, error)

    def _line_moved(self, place: Place) -> None:
        """The place has started or left."""
        self.sentry.forget(place)
        if place.line.counted:
            self.bulletin.publish_soon()
        if place.line.waiting and (first := self.lines.first(place.line)):
            first.wake()
