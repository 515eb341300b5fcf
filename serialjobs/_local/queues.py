"""The protocol on one machine.

A job joins by adding itself to the end of its key's queue, and looks at its predecessor in the same
step, under the table lock. With no predecessor it has the turn. A dead one it removes, and looks again.
Behind a live one it sleeps until that one leaves and rings its bell, or dies and drops its lifeline.
A wake-up only ever means "look again": the roster decides.
"""

from __future__ import annotations

import math
import time
from contextlib import suppress
from functools import cache
from itertools import dropwhile, islice, takewhile

from .._errors import SetupError
from .._messages import cancelled, queue_full
from .._model import Digest, Obstacle, Ticket
from .._workers import Duty
from .door import Door
from .member import Member
from .presence import Presence
from .roster import Damaged, Roster, watches_of
from .table import BRIEFLY, PATIENTLY, Busy

# What a look can find.
_TURN, _BEHIND, _MARKED, _CANCELLED, _REFUSED = range(5)

_COUNTED = 100  # of the jobs ahead, for a message: a crowd that times out must not take quadratic time


class Queues(Member):
    def __init__(self, directory: str | None) -> None:
        super().__init__(directory)
        self.door = Door()
        self.leaver = Duty("leaver", lambda: self.unfinished, self._keep_leaving, daemon=True)

    # Joining and looking

    def advance(self, ticket: Ticket) -> float | None:
        if ticket.behind and self._claim(ticket):
            return None
        self.tickets.add(ticket)
        if self.door.lines and ticket.on_loop and not ticket.id and not self.door.is_next(ticket):
            return math.inf
        try:
            self._notice_wipe(
                thorough=ticket.wake is not None and (not ticket.behind or ticket.marked_at > 0)
            )
            if self.unfinished:
                self._finish_leaving()
            found = self.table.run(self._watch if ticket.target else self._look, ticket, BRIEFLY)
        except Busy:
            if ticket.on_loop and not ticket.id:
                self.door.keep(ticket)
            return 0.005
        finally:
            if self.dead or self.rings:
                self._pass_on_news()
        if self.door.lines:
            self.door.clear(ticket)
        if found == _TURN:
            if ticket.wake and self.presence:
                self.presence.dismiss(ticket)
            return None
        if found == _BEHIND:
            ticket.behind = True
            if ticket.wake and self.presence:
                self.presence.attend(ticket)
            return math.inf
        if found == _CANCELLED:
            raise cancelled(ticket, self.obstacle(ticket))
        if found == _MARKED:
            # A dying process drops its marker a moment after its lifeline. Otherwise the holder's entry
            # was wiped, and nothing will tell us when it ends.
            ticket.marked_at = ticket.marked_at or time.monotonic()
            waited = time.monotonic() - ticket.marked_at
            if waited < 0.1 or ticket.behind or ticket.max_waiting != 0:
                return min(0.00002 + waited / 4, 0.05)
        raise queue_full(ticket, self.obstacle(ticket))

    def _look(self, roster: Roster, ticket: Ticket) -> int:
        presence = self.presence or self._arrive(roster)
        slot = ticket.slot
        if slot and self._has(roster, ticket):
            for held in (ticket, *ticket.earlier):
                if roster.holds(held.slot, held.id) and roster.is_cancelled(held.slot):
                    return _CANCELLED
            previous = roster.previous(slot)
        else:
            key = ticket.key
            if ticket.max_waiting is not None and not ticket.behind and self._is_full(roster, ticket):
                return _REFUSED
            if not roster.has_room():
                roster = self._make_room(roster, ticket)
            texts = (key.label, ticket.function, ticket.thread.encode("utf-8", "replace"))
            previous = self._add(roster, ticket, key.digest, texts, presence)
        if previous and self._is_behind(roster, ticket, previous, presence):
            return _BEHIND
        return _TURN if self._start(roster, ticket) else _MARKED

    def _claim(self, ticket: Ticket) -> bool:
        """Start a woken job without the lock, which its predecessor often has again for its next call.

        Nobody can get ahead of a job that is first. Anything less plain is left to a proper look.
        """
        roster = self.table.glance()
        try:
            if (
                roster
                and (presence := self.presence)
                and not (ticket.target or ticket.earlier)
                and self._has(roster, ticket)
                and roster.is_first(ticket.slot)
                and not roster.is_cancelled(ticket.slot)
                and self._start(roster, ticket)
            ):
                presence.dismiss(ticket)
                return True
        except (Damaged, IndexError, ValueError, PermissionError):  # for the proper look to deal with
            pass
        return False

    def _start(self, roster: Roster, ticket: Ticket) -> bool:
        if not (self.markers and self.markers.take(ticket, roster.inode)):
            return False
        now = time.time()
        roster.start(ticket.slot, now)
        ticket.started_at = now
        return True

    def _add(
        self,
        roster: Roster,
        ticket: Ticket,
        queue: Digest,
        texts: tuple[bytes, bytes, bytes] | None,
        presence: Presence,
    ) -> int:
        if ticket.id:  # its entry was lost
            presence.dismiss(ticket)
        ticket.queued_at = now = time.time()
        ticket.slot, ticket.id = slot, job = roster.take_id()
        return roster.add(slot, job, queue, presence.owner, now, texts)

    def _has(self, roster: Roster, ticket: Ticket) -> bool:
        presence = self.presence
        return (
            presence is not None
            and roster.holds(ticket.slot, ticket.id)
            and roster.process(ticket.slot) == presence.process
        )

    def _is_behind(self, roster: Roster, ticket: Ticket, previous: int, presence: Presence) -> bool:
        dead = None
        while previous:
            process = roster.process(previous)
            if process != dead and self._is_alive(process):
                self._sleep_behind(roster, ticket, previous, presence)
                return True
            dead = process
            self._bury(roster, previous)
            previous = roster.previous(ticket.slot)
        return False

    def _sleep_behind(self, roster: Roster, ticket: Ticket, other: int, presence: Presence) -> None:
        if ticket.wake:
            roster.set_bell(ticket.slot, presence.enrol(ticket, roster.process(other), roster.pid(other)))

    def _is_full(self, roster: Roster, ticket: Ticket) -> bool:
        assert ticket.max_waiting is not None
        if roster.length(ticket.key.digest) <= ticket.max_waiting:
            return False
        is_alive = cache(self._is_alive)
        live = 0  # the first of them has the turn
        for slot in roster.queue(ticket.key.digest):
            live += is_alive(roster.process(slot)) and not (live and roster.is_cancelled(slot))
            if live > ticket.max_waiting:
                return True
        return False

    def _watch(self, roster: Roster, ticket: Ticket) -> int:
        """The look of a ticket that waits for another job's end."""
        presence = self.presence or self._arrive(roster)
        target = ticket.target
        assert target and self.markers
        if not self._is_live(roster, target):
            first = roster.first(target.digest)
            wiped = not (first and roster.has_started(first)) and self.markers.is_taken(
                target.digest, roster.inode
            )
            return _MARKED if wiped else _TURN
        if not self._has(roster, ticket):
            if not roster.has_room():
                roster = self._make_room(roster, ticket)
            self._add(roster, ticket, watches_of(target.id), None, presence)
        roster.set_watched(target.slot)
        self._sleep_behind(roster, ticket, target.slot, presence)
        return _BEHIND

    def listen(self, ticket: Ticket, seconds: float) -> bool:
        presence = self.presence
        try:
            if presence is None or not presence.listen(ticket, seconds):
                return False
        except OSError as error:
            raise self.directory.explain(error) from None
        return True

    # Leaving

    def leave(self, ticket: Ticket) -> None:
        if ticket not in self.tickets:
            return
        if ticket.wake and self.presence:
            self.presence.dismiss(ticket)
        if self.door.lines:
            self.door.clear(ticket)
        try:
            if self.markers:
                self.markers.release(ticket)
            if ticket.id:
                self.table.run(self._remove, ticket, BRIEFLY if ticket.on_loop else PATIENTLY)
        except Busy:
            self._leave_later(ticket)
        except SetupError:
            self._withdraw() if self._is_only(ticket) else self._leave_later(ticket)
        if self.rings:
            self._pass_on_news(ticket)
        self.tickets.discard(ticket)

    def _remove(self, roster: Roster, ticket: Ticket) -> None:
        if roster.holds(ticket.slot, ticket.id):
            for slot in roster.remove(ticket.slot):
                self._ring_later(roster.ring(slot))
            if roster.is_empty() and not self.unfinished:
                self.table.shrink(roster)
        else:
            # Either an interrupt came between the removal and the ring, or the entry was damaged.
            roster.rebuild()
            self._wake_everyone_later()

    def _leave_later(self, ticket: Ticket) -> None:
        self.unfinished.add(ticket)
        with suppress(RuntimeError):  # no threads at exit, where the process's death will do it
            self.leaver.call()

    def _keep_leaving(self) -> None:
        try:
            self._finish_leaving(PATIENTLY)
        except Busy:
            pass
        except SetupError:  # out of descriptors, say
            if self.tickets:
                time.sleep(0.05)
            else:
                self.unfinished.clear()
                self._withdraw()

    def _finish_leaving(self, patience: float = BRIEFLY) -> None:
        def remove_all(roster: Roster, _: None) -> None:
            for ticket in list(self.unfinished):
                self._remove(roster, ticket)
                self.unfinished.discard(ticket)

        try:
            self.table.run(remove_all, None, patience)
        finally:
            self._pass_on_news()

    # Who is in the way

    def obstacle(self, ticket: Ticket) -> Obstacle:
        def survey(roster: Roster, _: None) -> Obstacle:
            if ticket.target and roster.holds(ticket.target.slot, ticket.target.id):
                return Obstacle(roster.read(ticket.target.slot))
            key = ticket.key.digest
            own = ticket.slot if roster.holds(ticket.slot, ticket.id) else 0
            queue = takewhile(lambda slot: slot != own, roster.queue(key))
            holder = next(dropwhile(lambda slot: not self._is_alive(roster.process(slot)), queue), 0)
            if holder and (not own or roster.is_last(own)):
                return Obstacle(roster.read(holder), max(0, roster.length(key) - 1 - bool(own)))
            if holder:
                others = sum(1 for _ in islice(queue, _COUNTED))
                return Obstacle(roster.read(holder), others, exact=others < _COUNTED)
            if self.markers and self.markers.is_taken(key, roster.inode):
                return Obstacle(None, note=f"a job from before {self.directory.path} was wiped still runs")
            return Obstacle(None)

        try:
            return self.table.run(survey, None, 0.02)
        except Busy:
            return Obstacle(None, note=self._who_has_the_lock())

    def _who_has_the_lock(self) -> str:
        return f"pid {self.table.peek(Roster.writer, 0)} seems paused with {self.directory.roster} locked"
