"""The back end for several hosts. The server's lock manager keeps the order and frees the dead."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from .._errors import DeadlockError, SerialJobsError, SetupError, TurnLost
from .._model import Key, Record, Ref, Ticket, is_inherited
from . import board
from .connect import APPLICATION
from .line import Place
from .session import drop_inherited
from .turns import Turns

_DEADLOCKS = Key("\0deadlocks")  # under its gate, one process at a time looks for a cycle


class PostgresBackend(Turns):
    remote = True

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.pid = os.getpid()
        self.host: str | None = socket.gethostname()

    def close(self) -> None:
        if is_inherited(self):
            drop_inherited()
        else:
            self.bulletin.publish()
            self.pool.close_idle()

    def listen(self, ticket: Ticket, seconds: float) -> bool:
        return False

    # Deadlocks

    def announce(self, notices: list[Ticket], holders: Sequence[Ref], target: Ref) -> bool:
        notice = Ticket(self, _DEADLOCKS, b"", "")
        notices.append(notice)
        if self.lines.is_ours(target.id):  # alive for as long as the notice stands, at the server or not
            target = target._replace(slot=0)

        def check_and_publish() -> None:
            try:
                self.survey.check_for_deadlock(holders, target)
            except DeadlockError:
                time.sleep(0.05)  # an edge outlives its wait by a round trip, so a true cycle must last
                self.survey.check_for_deadlock(holders, target)
            self.bulletin.waits[notice] = (holders, target)
            self.bulletin.publish()

        self.pool.exclusively(board.gate_lock(_DEADLOCKS.digest), check_and_publish)
        return True

    def leave(self, ticket: Ticket) -> None:
        if ticket.key is _DEADLOCKS:
            self.bulletin.waits.pop(ticket, None)
            with suppress(SetupError):
                self.bulletin.publish()
        super().leave(ticket)

    # Looking on, and steering

    def jobs(self, key: Key | None) -> list[Record]:
        return self.survey.jobs(key)

    def refresh(self, ticket: Ticket) -> Record:
        place: Place = ticket.private
        return place.record()

    def lifelines(self, ticket: Ticket) -> list[int]:
        return [ticket.private.lease.session.socket]

    def cancel(self, job: Ref) -> bool:
        if self.lines.is_ours(job.id):
            if place := self.lines.places.get(job.id):
                place.cancel()
                place.wake()
            return place is not None
        self._require_listed(job)
        its = board.session_of(job.id)
        allowed = self.pool.ask(
            "select pg_has_role(usesysid, 'usage') or pg_has_role('pg_signal_backend', 'usage') "
            f"from pg_stat_activity where pid in ({its})"
        )
        if allowed == [[b"f"]]:
            raise SerialJobsError(f"job {job.id} is another role's; cancelling it needs pg_signal_backend")
        # The notification says which job is meant, and is all that a running one gets.
        if not self.pool.ask(f"select pg_notify('{APPLICATION}_' || pid, '{job.id}') from ({its}) as its"):
            return False
        self.pool.ask(f"select pg_cancel_backend(pid) from pg_locks where not granted and pid in ({its})")
        return True

    def cancel_requested(self, job: Ref) -> bool:
        if place := self._own(job, "read cancel_requested of"):
            self._ask_holder(place)
        return bool(place and (place.cancelled or place.ticket.lost))

    def report(self, job: Ref, message: bytes, progress: float | None) -> None:
        if place := self._own(job, "report on"):
            place.message, place.progress = message, progress
            self._ask_holder(place, "select")

    def fencing_token(self, job: Ref) -> int | None:
        place = self._own(job, "read the fencing_token of")
        # The message makes the commit durable. Without it, the number could come again after a crash.
        draw = f"select pg_current_xact_id(), pg_logical_emit_message(true, '{APPLICATION}', '')"
        if place:
            place = place.follower or place
            if not place.token and (rows := self._ask_holder(place, draw)):
                # It counts only if every key of the call was still held when it was drawn.
                if all(self._ask_holder(earlier.private, "select") for earlier in place.ticket.earlier):
                    place.token = place.token or int(rows[0][0] or 0)
            if place.token:
                return place.token
            for ticket in (*place.ticket.earlier, place.ticket):
                if ticket.lost:
                    raise TurnLost(ticket.lost)
        raise SerialJobsError(f"job {job.id} has a fencing_token only while it runs")

    def _own(self, job: Ref, action: str) -> Place | None:
        """None if the job is over."""
        if not self.lines.is_ours(job.id) and self.pool.ask(board.session_of(job.id)):
            raise SerialJobsError(f"on PostgreSQL, only its own process can {action} job {job.id}")
        return self.lines.places.get(job.id)
