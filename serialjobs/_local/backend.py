"""The back end for one machine: the queues, and the means to see and steer them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

from .._errors import SetupError
from .._model import Key, Record, Ref, Ticket
from .queues import Queues
from .roster import Roster, decode, edges_of
from .table import BRIEFLY, PATIENTLY, Busy

T = TypeVar("T")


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
