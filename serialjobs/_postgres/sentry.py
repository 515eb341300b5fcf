"""The one thread that wakes a waiting job when the server speaks. It reads nothing; the job looks."""

from __future__ import annotations

import socket
from contextlib import suppress

from .._workers import LINGER, Duty
from .line import Place
from .session import readable


class Sentry:
    def __init__(self) -> None:
        self.watched: dict[Place, list[int]] = {}
        self.bell: socket.socket | None = None
        self.duty = Duty("sentry", lambda: self.watched, self._serve, daemon=True)
        self.able = True

    def watch(self, place: Place, sockets: list[int]) -> bool:
        """Wake the place once, when one of the sockets has input. False if that is not certain."""
        self.watched[place] = sockets
        self._ring()
        try:
            self.duty.call()
        except RuntimeError:  # no thread to be had
            return False
        return self.able

    def forget(self, place: Place) -> None:
        # The second clause is for a repeat, after an interrupt between these two lines.
        if self.watched.pop(place, None) or (place.admitted and place.ticket.leaving):
            self._ring()

    def _ring(self) -> None:
        if bell := self.bell:
            with suppress(OSError):  # full, or just closed
                bell.send(b".")

    def _serve(self) -> None:
        try:
            ear, bell = socket.socketpair()
        except OSError:
            self.able = False
            self._wake(list(self.watched.copy()))
            return
        with ear, bell:
            bell.setblocking(False)
            self.bell, self.able = bell, True
            while self._serve_once(ear):
                pass
            self.bell = None

    def _serve_once(self, ear: socket.socket) -> bool:
        watched = self.watched.copy()
        sockets = {ear.fileno()}.union(*watched.values())
        try:
            ready = set(readable(sockets, None if watched else LINGER))
        except OSError:  # on Windows, one that was closed meanwhile
            ready = sockets - {ear.fileno()}
        self._wake([place for place, own in watched.items() if not ready.isdisjoint(own)])
        if ear.fileno() in ready:
            ear.recv(4096)
        return bool(ready)

    def _wake(self, places: list[Place]) -> None:
        for place in places:
            if self.watched.pop(place, None):
                place.wake()
