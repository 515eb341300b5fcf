"""Looking at jobs, waiting for them and steering them."""

from __future__ import annotations

import time
from typing import Any, Literal

from ._config import current_backend
from ._keys import literal
from ._model import MESSAGE_BYTES, Record, Ref, Ticket, is_inherited, to_label
from ._turn import Turn, innermost, stuck_while_waiting
from ._waiting import Wait, check_timeout, off_loop
from ._workers import dispatch


class Job:
    """A job as of when it was fetched. Its methods, and `cancel_requested`, reach the live one."""

    __slots__ = ("_record", "_turn")

    def __init__(self, record: Record, turn: Turn | None = None) -> None:
        self._record = record
        self._turn = turn

    @property
    def id(self) -> int:
        return self._record.ref.id

    @property
    def key(self) -> str:
        return self._record.key

    @property
    def function(self) -> str:
        return self._record.function

    @property
    def state(self) -> Literal["waiting", "running"]:
        return "waiting" if self._record.started_at is None else "running"

    @property
    def pid(self) -> int:
        return self._record.pid

    @property
    def host(self) -> str | None:
        """The job's machine, where a server keeps the queues."""
        return self._record.host

    @property
    def thread(self) -> str:
        """The name of the thread that joined the queue."""
        return self._record.thread

    @property
    def queued_at(self) -> float:
        """Seconds since the epoch, like `started_at`."""
        return self._record.queued_at

    @property
    def started_at(self) -> float | None:
        return self._record.started_at

    @property
    def progress(self) -> float | None:
        return self._record.progress

    @property
    def message(self) -> str | None:
        return self._record.message

    @property
    def cancel_requested(self) -> bool:
        """Whether the job has been asked to stop, or has lost its turn."""
        return any(map(current_backend().cancel_requested, self._refs()))

    @property
    def fencing_token(self) -> int | None:
        """On a server, a number that is higher for each later turn. None on one machine."""
        return current_backend().fencing_token(self._record.ref)

    def cancel(self) -> bool:
        """Give a waiting caller JobCancelled, or ask a running job to stop. False if it is over."""
        return current_backend().cancel(self._record.ref)

    def report(self, message: str, progress: float | None = None) -> None:
        """Say what the job is doing, and how far it is from 0 to 1, for listings to show."""
        if not isinstance(message, str):
            raise TypeError(f"the message must be text, not {type(message).__name__}")
        if progress is not None and not 0 <= progress <= 1:
            raise ValueError(f"progress must be from 0 to 1, not {progress}")
        label = to_label(message, MESSAGE_BYTES)
        for ref in self._refs():
            current_backend().report(ref, label, None if progress is None else float(progress))

    def wait(self, timeout: float | None = None) -> None:
        """Return once the job is over, however it ended, or raise WaitTimeout."""
        wait = self._watch(timeout, on_loop=False)
        try:
            try:
                wait.block()
            finally:
                _stop(wait)
        except BaseException:
            _stop(wait)
            raise

    async def wait_async(self, timeout: float | None = None) -> None:
        """The same as `wait`, for a task."""
        wait = self._watch(timeout, on_loop=True)
        remote = wait.ticket.backend.remote
        try:
            await wait.suspend(lambda: _stop(wait))
            await off_loop(lambda: _stop(wait)) if remote else _stop(wait)
        except BaseException:
            dispatch(lambda: _stop(wait)) if remote else _stop(wait)
            raise

    def _watch(self, timeout: float | None, on_loop: bool) -> Wait:
        check_timeout(timeout)
        backend = current_backend()
        ticket = Ticket(backend, literal(self.key), b"", "", on_loop=on_loop)
        ticket.target = self._record.ref
        return Wait(ticket, time.monotonic(), timeout, stuck_while_waiting(backend, on_loop))

    def _refs(self) -> list[Ref]:
        """A call with several keys is listed once under each, and answers for all of them."""
        return [ticket.ref() for ticket in self._turn.tickets] if self._turn else [self._record.ref]

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, Job) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self._record,)

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.state} on {self.key!r}: {self.function!r}, pid {self.pid}>"


def _stop(wait: Wait) -> None:
    if not is_inherited(wait.ticket.backend):
        wait.close()
        wait.ticket.leaving = True
        wait.ticket.backend.leave(wait.ticket)


def active_jobs(key: str | None = None) -> list[Job]:
    """The live jobs of one key, or of all, in every process: the running one, then the waiting in order."""
    return [Job(record) for record in current_backend().jobs(None if key is None else literal(key))]


def current_job() -> Job | None:
    """The innermost job that the caller is running, or None."""
    turn = innermost()
    return Job(turn.backend.refresh(turn.tickets[-1]), turn) if turn else None
