"""This process as the others see it: a lifeline that ends when it dies, and two bells that wake it.

One sleeping thread at a time listens at the front bell itself, which saves a switch of threads and means
that a plain script never gets a second one. All other waiters share the back bell and its listener.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from .._identity import birth
from .._locks import ThreadLock
from .._model import Ticket
from .._workers import LINGER, Duty
from .directory import Directory
from .system import system

FRONT, BACK = 1, 2
EVERYONE, _NOBODY = 0, 1 << 63  # rung in place of an id

_NOTHING: dict[str, int] = {}

# Windows waits for at most 64 things, and descriptors are scarce too. Beyond this, lifelines take turns.
_MOST_WATCHED = 48


class Presence:
    def __init__(self, directory: Directory, due: Callable[[list[Ticket]], list[Ticket]]) -> None:
        self.directory = directory
        self.due = due
        self.process = int.from_bytes(os.urandom(8))
        self.owner = (self.process, os.getpid(), birth())
        self.lifeline = system.open_lifeline(directory.lifeline(self.process), directory.access)
        self.closed = False
        self.listening = False  # at the front bell
        self.bells: dict[int, system.Bell] = {}
        self.using_bells = ThreadLock()  # so that none is closed while another thread rings it
        self.front: dict[int, Ticket] = {}  # at most one, claimed with setdefault
        self.back: dict[int, Ticket] = {}  # by id
        self.followed: dict[str, int] = {}  # the lifelines that the back bell's waiters depend on, with pids
        self.listener = Duty(
            "listener", lambda: self.back or (self.closed and BACK in self.bells), self._serve, daemon=True
        )

    def is_intact(self) -> bool:
        paths = [self.directory.bell(self.process, number) for number in list(self.bells)]
        return os.path.exists(self.directory.lifeline(self.process)) and all(map(system.bell_exists, paths))

    def enrol(self, ticket: Ticket, process: int, pid: int) -> int:
        """Under the table lock: have the ticket woken by a ring or that process's death. Gives its bell."""
        ticket.private = _NOTHING if process == self.process else {self.directory.lifeline(process): pid}
        at_front = (
            ticket.blocking and ticket.id not in self.back and self.front.setdefault(0, ticket) is ticket
        )
        number = FRONT if at_front else BACK
        if number not in self.bells:
            self.bells[number] = system.Bell(self.directory.bell(self.process, number), self.directory.access)
        if not at_front:
            self.back[ticket.id] = ticket
        return number

    def attend(self, ticket: Ticket) -> None:
        """After `enrol`, outside the lock: see that somebody listens for the ticket."""
        if ticket.id not in self.back:
            return
        if not ticket.private.keys() <= self.followed.keys():
            self.followed.update(ticket.private)
            self._ring(BACK, _NOBODY)
        self.listener.call()

    def dismiss(self, ticket: Ticket) -> None:
        if self.front.get(0) is ticket:
            self.front.pop(0, None)
        elif self.back.pop(ticket.id, None) and not self.back:
            self._ring(BACK, _NOBODY)  # lets the listener go

    def listen(self, ticket: Ticket, seconds: float) -> bool:
        if self.front.get(0) is not ticket:
            return False
        try:
            self.listening = True  # before the check, so that `close` sees it or this sees `closed`
            if seconds < 0.001:  # a bell's sleep is rounded up to a millisecond
                time.sleep(seconds)
            elif not self.closed:
                self.bells[FRONT].wait(ticket.private, min(seconds, system.RECHECK))
        finally:
            self.listening = False
            if self.closed:
                self._close_bell(FRONT)
        return True

    def wake(self, process: int, bell: int, job: int) -> None:
        """Wake a job of any process. Raises OSError if its bell cannot be reached."""
        if process != self.process:
            system.ring(self.directory.bell(process, bell), job)
        elif bell == FRONT or job == EVERYONE:
            self._ring(bell, job)
        elif (ticket := self.back.get(job)) and ticket.wake:
            ticket.wake()

    def _ring(self, number: int, job: int) -> None:
        with self.using_bells:
            if bell := self.bells.get(number):
                bell.ring(job)

    def _serve(self) -> None:
        while self._serve_once():
            pass

    def _serve_once(self) -> bool:
        bell = self.bells.get(BACK)
        if self.closed or bell is None:
            while self.back:
                self._wake_all([self.back.pop(job, None) for job in list(self.back)])
            self._close_bell(BACK)
            return False
        followed = self.followed
        seconds = system.RECHECK if self.back else LINGER
        if len(followed) > _MOST_WATCHED:
            followed.clear()
            for ticket in list(self.back.values()):
                followed.update(ticket.private)
        watched = dict(itertools.islice(followed.copy().items(), _MOST_WATCHED))
        try:
            unwatched = [path for path in followed.copy() if path not in watched]
            rung, dead = bell.wait(watched, min(seconds, 0.2) if unwatched else seconds)
            dead += [path for path in unwatched if not system.is_alive(path)]
            if rung == [] and not dead:
                if not self.back:
                    return False
                if not self.is_intact():
                    rung = [EVERYONE]
        except OSError:  # out of descriptors, say: each waiter looks for itself, and reports what it finds
            time.sleep(0.2)
            rung, dead = [EVERYONE], []
        for path in dead:
            followed.pop(path, None)
        if rung is None:
            self._wake_all(self.due(list(self.back.values())))
        else:
            self._wake_all(list(self.back.values()) if EVERYONE in rung else map(self.back.get, rung))
        if dead:
            self._wake_all([t for t in list(self.back.values()) if not t.private.keys().isdisjoint(dead)])
        return True

    def _wake_all(self, tickets: Iterable[Ticket | None]) -> None:
        for ticket in tickets:
            if ticket and ticket.wake:
                ticket.wake()

    def _close_bell(self, number: int) -> None:
        with self.using_bells:
            if bell := self.bells.pop(number, None):
                bell.close()

    def close(self, remove_files: bool) -> None:
        """Look dead to the others, which wakes them, and send this process's waiters to look again."""
        self.closed = True
        lifeline, self.lifeline = self.lifeline, -1
        system.close(lifeline)
        for number, in_use in (
            (FRONT, self.listening),
            (BACK, bool(self.back) or self.listener.claim.locked()),
        ):
            with suppress(OSError):
                self._ring(number, EVERYONE) if in_use else self._close_bell(number)
        self._wake_all(list(self.front.values()))
        if remove_files:
            self.directory.remove_files(self.process)
