"""One key's jobs in this process.

The running job has a session, and so has the first waiting one, which stands in the server's queue. The
others wait here in order, and each takes its place at the server when the one before it starts. One
thread, the line's agent, waits at the server and keeps the count of those others up to date.
"""

from __future__ import annotations

import socket
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from .._errors import SetupError
from .._model import Ticket
from .._workers import Duty
from . import board
from .sessions import Broken, Interrupted, Session, Sessions, close


class Place:
    """The back end's own part of a ticket."""

    session: Session | None = None
    admitted = False  # it has found the key taken, so its session is the agent's until it is granted
    granted = False
    cancelled = False
    failure: SetupError | None = None
    message = b""
    progress: float | None = None
    token: int | None = None

    def __init__(self, line: Line, label: Callable[[], str]) -> None:
        self.line = line
        self.label = label
        self.using = threading.RLock()  # held by whoever talks to the server on the caller's behalf
        self.watchers: set[Ticket] = set()


def statement(ticket: Ticket, wait: bool) -> str:
    """Asks for the ticket's turn. A watch asks for its target's id, and lets go again at once."""
    manner = "" if wait else "try_"
    if ticket.target:
        return f"select pg_{manner}advisory_xact_lock_shared({board.id_lock(ticket.target.id)})"
    return (
        f"select pg_advisory_lock({board.id_lock(ticket.id)}), "
        f"pg_{manner}advisory_lock({board.key_lock(ticket.key.digest)})"
    )


def wake(ticket: Ticket) -> None:
    if ticket.wake:
        ticket.wake()


class Line:
    def __init__(self, sessions: Sessions, process: int, lock: threading.RLock) -> None:
        self.sessions = sessions
        self.process = process
        self.lock = lock  # for all that follows; never held while the server is asked
        self.holder: Ticket | None = None
        self.waiting: OrderedDict[Ticket, None] = OrderedDict()
        self.abandoned: list[Place] = []
        self.bell: socket.socket | None = None
        self.tally: Session | None = None
        self.agent = Duty("agent", self._has_work, self._serve, daemon=True)

    def first(self) -> Ticket | None:
        with self.lock:
            return next(iter(self.waiting), None)

    def grant(self, ticket: Ticket) -> None:
        with self.lock:
            if ticket in self.waiting:
                self.holder = ticket
                ticket.private.granted = True
                del self.waiting[ticket]

    def remove(self, ticket: Ticket) -> bool:
        """True if the ticket's session is the caller's to dispose of."""
        place: Place = ticket.private
        with self.lock:
            own = place.granted or not place.admitted
            if not own:
                self.abandoned.append(place)
            self.waiting.pop(ticket, None)
            if self.holder is ticket:
                self.holder = None
        if not place.granted:
            self.nudge()
        return own

    def nudge(self) -> None:
        with self.lock:
            if self.bell:
                with suppress(BlockingIOError):
                    self.bell.send(b".")
        if self._has_work():
            self.agent.call()

    def _has_work(self) -> bool:
        first = self.first()
        return bool(self.abandoned or (first and first.private.admitted))

    def _serve(self) -> None:
        try:
            ear, bell = socket.socketpair()
        except OSError as error:
            self._fail_all(self.sessions.failure(error))
            self._dispose_of_abandoned()
            return
        with ear, bell:
            ear.setblocking(False)
            bell.setblocking(False)
            self.bell = bell
            try:
                while self._has_work():
                    self._serve_once(ear)
                    with suppress(BlockingIOError):
                        ear.recv(65536)
            finally:
                with self.lock:
                    self.bell = None
                self._count(None)

    def _serve_once(self, ear: socket.socket) -> None:
        self._dispose_of_abandoned()
        ticket = self.first()
        if ticket is None or not ticket.private.admitted:
            return
        place: Place = ticket.private
        try:
            if place.session is None:
                place.session, _ = self.sessions.take(None, place.label())
                ticket.slot = board.ON_SERVER
            session = place.session
            if not session.busy:
                session.send(statement(ticket, wait=True))
            self._count(ticket)
            try:
                if session.receive() is None:
                    session.sleep(None, ear)
                    if session.receive() is None:
                        return
            except Interrupted:
                session.ask("select")  # takes in the notification that a cancel for this job comes with
                if b"%d" % ticket.id not in session.cancelled:
                    return  # meant for an earlier job; ask again
                place.cancelled = True
                self.remove(ticket)
            else:
                self.grant(ticket)
        except Broken as error:
            place.failure = self.sessions.failure(f"the connection ended during the wait: {error}")
            self.remove(ticket)
        except SetupError as error:
            self._fail_all(error)
        wake(ticket)

    def _fail_all(self, error: SetupError) -> None:
        """Those behind would each take as long to find the same."""
        with self.lock:
            tickets = [ticket for ticket in self.waiting if ticket.private.admitted]
        for ticket in tickets:
            ticket.private.failure = SetupError(*error.args)
            self.remove(ticket)
            wake(ticket)

    def _dispose_of_abandoned(self) -> None:
        while self.abandoned:
            place = self.abandoned.pop()
            session, place.session = place.session, None
            if session:
                close(session)  # not reused: the lock may be granted, or a cancel arrive, at any moment

    def _count(self, first: Ticket | None) -> None:
        """Show the other hosts how many wait behind the first, on a session of its own."""
        behind = len(self.waiting) - 1 if first and not first.target else 0
        tally = self.tally
        try:
            if first and behind > 0:
                label = board.tally_label(first.key.digest, self.process, behind)
                if tally is None:
                    self.tally, _ = self.sessions.take("select", label)
                elif tally.label != label:
                    tally.label = label
                    tally.ask("select")
            elif tally:
                self.tally = None
                self.sessions.give_back(tally)
        except (Broken, SetupError):  # the count is missing until the next change; the jobs do not need it
            self.tally = None
            if tally:
                close(tally)
