"""What other hosts need to know and no lock tells: further waiters, and who waits for whom."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

from .._errors import SetupError
from .._locks import yielding_lock
from .._model import Ref, Ticket
from .._workers import Duty
from . import board
from .line import Lines
from .pool import Lease, is_reentered

_PAUSE = 0.01  # seconds between two updates in the background


class Bulletin:
    """Has a session for each page, and so none while there is nothing to tell."""

    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self.waits: dict[Ticket, tuple[Sequence[Ref], Ref]] = {}  # holders and target, by notice
        self.lock = yielding_lock()
        self.pages: list[Lease] = []
        self.shown: dict[Lease, str] = {}
        self.stale = False
        self.duty = Duty("bulletin", lambda: self.stale, self._catch_up, daemon=True)

    def publish_soon(self) -> None:
        self.stale = True
        with suppress(RuntimeError):  # no thread to be had; the next change tries again
            self.duty.call()

    def _catch_up(self) -> None:
        self.stale = False
        with suppress(SetupError):  # the jobs themselves do not need it
            self.publish()
        time.sleep(_PAUSE)

    def publish(self) -> None:
        if is_reentered(self.lock):
            self.publish_soon()
            return
        with self.lock:
            labels = board.pages(self.edges(), self._tallies())
            self.pages += [Lease(self.lines.pool) for _ in labels[len(self.pages) :]]
            # In this order, an edge that moves to an earlier page is never missing.
            for page, label in zip(self.pages, labels, strict=False):
                if self.shown.pop(page, None) != label:
                    page.ask(f"{label}select")
                self.shown[page] = label
            for page in self.pages[len(labels) :]:
                self.shown.pop(page, None)
                page.give_back()

    def edges(self) -> list[tuple[int, Ref]]:
        """Of a holder's waits in one line, the last is enough: whatever delays the others delays it."""
        edges: dict[tuple[int, object], Ref] = {}
        for holders, target in self.waits.copy().values():
            for holder in holders:
                name = (holder.id, target.id if target.slot == board.ON_SERVER else target.digest)
                edges[name] = max(target, edges.get(name, target))
        return [(holder, target) for (holder, _), target in edges.items()]

    def _tallies(self) -> list[tuple[int, int]]:
        """Each count is tied to the job at the server, so it lapses when that one starts."""
        with self.lines.lock:
            lines = [list(line.waiting) for line in self.lines.lines.copy().values() if len(line.waiting) > 1]
        return [
            (first.ticket.id, count)
            for first, *others in filter(None, lines)
            if not first.ticket.target and (count := sum(place.admitted for place in others))
        ]
