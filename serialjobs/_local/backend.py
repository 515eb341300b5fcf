"""The back end for one machine: the queues, the means to see and steer them, and their deadlocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeVar

from .. import _deadlock
from .._errors import SetupError
from .._model import Digest, Key, Record, Ref, Ticket
from .queues import Queues
from .roster import Roster, decode, edges_of
from .table import BRIEFLY, PATIENTLY, Busy

T = TypeVar("T")

_NO_KEY = Key("(a wait)")


class LocalBackend(Queues):
    host: str | None = None
    remote = False

    def location(self) -> str:
        return self.directory.path

    def jobs(self, key: Key | None) -> list[Record]:
        def copy(roster: Roster, locked: bool = False) -> list[tuple[int, int, bytes]]:
            slots = roster.queue(key.digest) if key and locked else roster.entries()
            return [(roster.process(slot), slot, roster.copy(slot)) for slot in slots if roster.is_job(slot)]

        self._notice_wipe(thorough=False)
        try:
            cells = self.table.run(copy, True, PATIENTLY)
        except Busy:
            cells = self.table.peek(copy, [])
        self._pass_on_news()
        is_alive = cache(self._is_alive)
        try:
            records = [decode(cell, slot) for process, slot, cell in cells if is_alive(process)]
        except OSError as error:
            raise self.directory.explain(error) from None
        if key:
            return [record for record in records if record.ref.digest == key.digest and record.ref.id]
        return sorted(records, key=lambda record: (record.key, record.ref))

    def refresh(self, ticket: Ticket) -> Record:
        record = ticket.record()
        with suppress(Busy):
            if listed := self._with_job(ticket.ref(), Roster.read, BRIEFLY):
                return record._replace(progress=listed.progress, message=listed.message)
        return record

    def cancel(self, job: Ref) -> bool:
        def cancel(roster: Roster, slot: int) -> bool:
            roster.cancel(slot)
            # A call with several keys may hold this one and be waiting for a later one.
            awaited = [roster.edge(edge, job.digest)[1] for edge in roster.queue(edges_of(job.digest))]
            for ref in (job, *awaited):
                if roster.holds(ref.slot, ref.id):
                    self._ring_later(roster.ring(ref.slot))
            return True

        try:
            return bool(self._with_job(job, cancel, 5.0))
        except Busy:
            raise SetupError(f"cannot cancel job {job.id}: {self._who_has_the_lock()}") from None
        finally:
            self._pass_on_news()

    def cancel_requested(self, job: Ref) -> bool:
        try:
            return bool(self._with_job(job, Roster.is_cancelled, PATIENTLY))
        except Busy:
            return self.table.peek(lambda r: r.holds(job.slot, job.id) and r.is_cancelled(job.slot), False)

    def report(self, job: Ref, message: bytes, progress: float | None) -> None:
        with suppress(Busy):  # a job is not held up for the sake of its progress bar
            self._with_job(job, lambda roster, slot: roster.report(slot, message, progress), PATIENTLY)

    def fencing_token(self, job: Ref) -> int | None:
        return None

    def _with_job(self, job: Ref, action: Callable[[Roster, int], T], patience: float) -> T | None:
        def if_live(roster: Roster, job: Ref) -> T | None:
            return action(roster, job.slot) if self._is_live(roster, job) else None

        return self.table.run(if_live, job, patience)

    def announce(self, notices: list[Ticket], holders: Sequence[Ref], target: Ref) -> bool:
        def check_and_add(roster: Roster, _: None) -> None:
            def edges(key: Digest) -> Iterable[_deadlock.Edge]:
                slots = roster.queue(edges_of(key))
                return [roster.edge(slot, key) for slot in slots if self._is_alive(roster.process(slot))]

            def delays(one: Ref, other: Ref) -> bool:
                return one.id <= other.id and self._is_live(roster, one) and self._is_live(roster, other)

            _deadlock.check(holders, target, edges, delays, lambda job: roster.read(job.slot))
            presence = self.presence or self._arrive(roster)
            for holder in holders:
                notice = Ticket(self, _NO_KEY, b"", "")
                notice.target = target
                notices.append(notice)
                self.tickets.add(notice)
                if not roster.has_room():
                    roster = self._make_room(roster, notice)
                self._add(roster, notice, edges_of(holder.digest), None, presence)
                roster.set_edge(notice.slot, holder, target)

        try:
            self.table.run(check_and_add, None, BRIEFLY)
        except Busy:
            return False
        return True
