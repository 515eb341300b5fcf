"""Who is calling: which task, greenlet or thread, which request of a pool, and under which commands."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any
from weakref import ref

from ._model import Ref, Ticket

# Through this variable `serialjobs run` tells its command which jobs are waiting for it to end.
_WRAPPERS = "SERIALJOBS_WRAPPERS"

_modules: dict[str, Any] = sys.modules


def identify(thread: threading.Thread | None) -> object:
    """An object that is the same, by `is`, for all calls from one task, greenlet or thread.

    Tasks and greenlets are held weakly, so that an abandoned one is collected and gives up its turn.
    """
    if "asyncio.tasks" in _modules:
        tasks = _modules["asyncio.tasks"]
        try:
            if (loop := tasks.events._get_running_loop()) and (task := tasks.current_task(loop)):
                return ref(task)
        except AttributeError:  # another thread is still importing it
            pass
    if "greenlet._greenlet" in _modules:
        try:
            greenlet = _modules["greenlet._greenlet"].getcurrent()
        except (AttributeError, RuntimeError):  # the same, or the interpreter is shutting down
            return thread
        if greenlet.parent is not None:
            return ref(greenlet)
    return thread


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def pool_request(caller: FrameType) -> FrameType | None:
    """The frame of the ThreadPoolExecutor request that the caller is part of, if any.

    Such a pool runs all of a thread's requests in one context, so nothing else tells them apart.
    """
    item = getattr(_modules.get("concurrent.futures.thread"), "_WorkItem", None)
    if item is None or threading.current_thread() is threading.main_thread():
        return None
    return next((frame for frame in stack(caller) if frame.f_code is item.run.__code__), None)


def wrappers() -> list[Ref]:
    """The jobs of `serialjobs run` whose command this process is part of."""
    numbers = [[int(part) for part in entry.split(":")] for entry in os.environ.get(_WRAPPERS, "").split()]
    return [Ref((high, low), job, slot) for high, low, job, slot in numbers]


def as_wrapper(ticket: Ticket) -> dict[str, str]:
    """The environment for a command that this ticket's job will wait for."""
    entry = ":".join(map(str, (*ticket.key.digest, ticket.id, ticket.slot)))
    return {**os.environ, _WRAPPERS: f"{os.environ.get(_WRAPPERS, '')} {entry}".strip()}
