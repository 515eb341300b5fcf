"""The wait: one protocol, and a way each for threads and tasks to sleep between its steps."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakValueDictionary

from ._errors import JobCancelled, WaitTimeout
from ._messages import describe, duration, log, name_key
from ._model import Digest, Ref, Ticket, is_inherited
from ._workers import dispatch

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Semaphore

K = TypeVar("K")
T = TypeVar("T")

LONG_WAIT = 60.0
SUSPICIOUS_WAIT = 2.0  # for a caller that the holder started, and is probably waiting for

# On Windows, Ctrl-C does not interrupt the main thread's wait for a lock.
_LONGEST_SLEEP = 0.2 if sys.platform == "win32" else LONG_WAIT

# A roster that is busy for an instant must not make `timeout=0` fail on a free key.
_GRACE = 0.5

_gates: WeakValueDictionary[int, Semaphore] = WeakValueDictionary()  # by loop, while tasks use them
_warned: dict[tuple[int, int], object] = {}  # by pid and holder
_looked_into: dict[Digest, float] = {}  # when a long waiter last asked who holds the key


def check_timeout(timeout: float | None) -> None:
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds or None, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None for no limit, not {timeout}")


class Wait:
    """A ticket's wait. Whoever makes one has to `close` it and leave the ticket, however it ends."""

    __slots__ = ("began", "closed", "deadline", "holders", "notices", "ticket", "warn_at")

    def __init__(
        self,
        ticket: Ticket,
        began: float,
        timeout: float | None,
        holders: Sequence[Ref],
        warn_after: float = LONG_WAIT,
    ) -> None:
        self.ticket = ticket
        self.began = began
        self.deadline = math.inf if timeout is None else began + timeout
        self.warn_at = began + warn_after
        self.holders = holders  # the places that cannot end while this wait lasts, until announced
        self.notices: list[Ticket] = []
        self.closed = False

    def step(self) -> float | None:
        """Look once. None if the wait is over, else the longest that the caller may sleep."""
        ticket = self.ticket
        backend = ticket.backend
        if is_inherited(backend):
            raise JobCancelled(f"the place in the queue for {name_key(ticket)} is the parent process's")
        pause = backend.advance(ticket)
        if pause is None:
            self.close()
            return None
        now = time.monotonic()
        deadline = self.deadline if ticket.behind else max(self.deadline, self.began + _GRACE)
        if now >= deadline:
            raise WaitTimeout(self._status(now, describe(backend.obstacle(ticket))))
        if self.holders and ticket.behind:
            if backend.announce(self.notices, self.holders, ticket.target or ticket.ref()):
                self.holders = ()
            else:
                pause = min(pause, 0.01)
            if self.closed:  # its task was cancelled while this ran on a worker
                self.close()
            elif ticket.earlier and not self.holders:  # only from now on can a cancel of those find this wait
                return self.step()
        if now >= self.warn_at:
            self.warn_at = now + LONG_WAIT
            self._warn(now)
        return min(pause, deadline - now)

    def close(self) -> None:
        self.closed = True
        for notice in self.notices:
            notice.on_loop = self.ticket.on_loop
            notice.backend.leave(notice)

    def block(self) -> None:
        """Sleep this thread until the wait is over."""
        ticket = self.ticket
        alarm = threading.Lock()  # looked up now, so that it is gevent's where gevent has patched it
        alarm.acquire()

        def wake() -> None:
            with suppress(RuntimeError):  # woken twice
                alarm.release()

        ticket.blocking = True
        ticket.wake = wake
        while (pause := self.step()) is not None:
            pause = self._until_warning(pause)
            if not ticket.backend.listen(ticket, pause):
                is_main = threading.current_thread() is threading.main_thread()
                alarm.acquire(timeout=min(pause, _LONGEST_SLEEP) if is_main else pause)

    async def suspend(self, abandon: Callable[[], None]) -> None:
        """Suspend this task until the wait is over. `abandon` is called if its loop turns out closed."""
        import asyncio

        loop = asyncio.get_running_loop()
        alarm = asyncio.Event()

        def wake() -> None:
            try:
                # From another task of this loop, the loop is known to be awake.
                if asyncio._get_running_loop() is loop and asyncio.current_task(loop):
                    alarm.set()
                else:
                    loop.call_soon_threadsafe(alarm.set)
            except RuntimeError:
                abandon()

        self.ticket.wake = wake
        remote = self.ticket.backend.remote
        while (pause := await self._step_off_loop(loop) if remote else self.step()) is not None:
            timer = loop.call_later(self._until_warning(pause), alarm.set)
            try:
                await alarm.wait()
            finally:
                timer.cancel()
            alarm.clear()

    async def _step_off_loop(self, loop: AbstractEventLoop) -> float | None:
        """A few at a time, or a crowd of tasks would become a crowd of threads. No step waits for a job."""
        import asyncio

        gate = _gates.setdefault(id(loop), asyncio.Semaphore(16))
        async with gate:
            return await off_loop(self.step)

    def _until_warning(self, pause: float) -> float:
        return max(0.0, min(pause, self.warn_at - time.monotonic()))

    def _status(self, now: float, cause: str) -> str:
        ticket = self.ticket
        subject = f"job {ticket.target.id} on " if ticket.target else ""
        return f"waited {duration(now - self.began)} for {subject}{name_key(ticket)}: {cause}"

    def _warn(self, now: float) -> None:
        backend, key = self.ticket.backend, self.ticket.key.digest
        if _looked_into.get(key, 0.0) > max(self.began, now - 1):  # one of a crowd has just asked for all
            return
        _remember(_looked_into, key, now)
        obstacle = backend.obstacle(self.ticket)
        holder = (backend.pid, obstacle.holder.ref.id if obstacle.holder else self.ticket.id)
        mine = object()
        if _warned.setdefault(holder, mine) is mine:
            _remember(_warned, holder, mine)
            log.warning("%s", self._status(now, describe(obstacle)))


def _remember(memory: dict[K, T], key: K, value: T) -> None:
    memory[key] = value
    if len(memory) > 20_000:
        for oldest in list(memory)[:10_000]:
            memory.pop(oldest, None)


async def off_loop(action: Callable[[], T]) -> T:
    """Run `action` on a worker, to its end even if this task is cancelled.

    The loop's own executor will not do: it may be full of callers that wait for this very job.
    """
    import asyncio
    from concurrent.futures import Future

    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    dispatch(run)
    return await asyncio.wrap_future(outcome)
