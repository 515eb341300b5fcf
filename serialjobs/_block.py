"""`with serialized(...)` and `async with serialized(...)`.

An interrupt can land on the first instruction of `__exit__`, where no `try` of ours can catch it. But
the `with` statement looks `__exit__` up before it enters, and lets go of it however it leaves. So each
lookup gives a fresh object, and a weak reference to that object gives the place up too.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from inspect import CO_GENERATOR
from types import FrameType
from typing import TYPE_CHECKING, Any
from weakref import ref

from ._caller import pool_request
from ._job import Job
from ._keys import for_block, in_order
from ._model import FUNCTION_BYTES, to_label
from ._spec import qualified
from ._turn import Turn


class _Statement(threading.local):
    """The `with` statement that is about to enter: its exit, and the list by which that finds its turn."""

    pending: tuple[int, ref[Any], list[Turn]] | None = None


_statement = _Statement()


class _FreshExit:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, block: Block | None, owner: type) -> Callable[..., Any]:
        if block is None:  # looked up on the class, as ExitStack does before 3.15
            return partial(self.method, ())
        own: list[Turn] = []
        fresh = partial(self.method, own, block)
        _statement.pending = (id(block), ref(fresh), own)
        return fresh


def _exit(own: list[Turn], block: Block, kind: object, error: object, traceback: object) -> None:
    turn = (own or block.entered)[-1]
    try:
        block.forget(turn)
        turn.leave()
    except BaseException:
        turn.leave()
        raise
    if kind is None:
        turn.raise_if_lost()


def _exit_async(
    own: list[Turn], block: Block, kind: object, error: object, traceback: object
) -> Awaitable[None]:
    turn = (own or block.entered)[-1]
    if turn.backend.remote and kind is not GeneratorExit:
        block.forget(turn)
        turn.safety_net = None  # the statement lets go of this exit before it awaits the result
        return _exit_remote(turn, kind)
    _exit(own, block, kind, error, traceback)
    return _DONE


async def _exit_remote(turn: Turn, kind: object) -> None:
    try:
        await turn.leave_async()
    finally:
        turn.leave_soon()
    if kind is None:
        turn.raise_if_lost()


class _Done:
    def __await__(self) -> Any:
        return iter(())


_DONE = _Done()


class Block:
    """One of these may be entered many times, and by many callers at once."""

    def __init__(
        self,
        texts: tuple[str, ...],
        compute: Callable[..., str] | None,
        timeout: float | None,
        max_waiting: int | None,
    ) -> None:
        self.texts, self.compute, self.timeout, self.max_waiting = texts, compute, timeout, max_waiting
        # The turns entered without a `with` statement. They share their tickets, so any may leave first.
        self.entered: list[Turn] = []

    def __enter__(self) -> Job:
        turn = self._prepare(sys._getframe(1))
        try:
            turn.take()
            return self._begin(turn)
        except BaseException:
            try:
                turn.leave()
            finally:
                turn.leave()
                self.forget(turn)
            raise

    async def __aenter__(self) -> Job:
        turn = self._prepare(sys._getframe().f_back or sys._getframe())
        try:
            await turn.take_async()
            return self._begin(turn)
        except BaseException as error:
            try:
                if not isinstance(error, GeneratorExit):
                    await turn.leave_async()
            finally:
                turn.leave_soon()
                self.forget(turn)
            raise

    if TYPE_CHECKING:

        def __exit__(self, kind: object, error: object, traceback: object) -> None: ...

        async def __aexit__(self, kind: object, error: object, traceback: object) -> None: ...

    else:
        __exit__ = _FreshExit(_exit)
        __aexit__ = _FreshExit(_exit_async)

    def _prepare(self, caller: FrameType) -> Turn:
        pending, _statement.pending = _statement.pending, None
        if self.compute or not self.texts:
            raise TypeError("a block has no arguments and no name to make a key from; give it a text key")
        texts = self.texts
        keys = [for_block(texts[0])] if len(texts) == 1 else in_order(map(for_block, texts))
        module = caller.f_globals
        label = _label(module.get("__file__"), module.get("__name__"), caller.f_code.co_qualname)
        turn = Turn(keys, label, self.timeout, self.max_waiting)
        turn.is_block = True
        # From Python 3.15, ExitStack looks the exit up as the statement does. But it may be dropped while
        # the program goes on, which must not end the turn.
        is_statement = module.get("__name__") != "contextlib"
        if is_statement and pending and pending[0] == id(self) and (fresh := pending[1]()):
            pending[2].append(turn)
            turn.safety_net = ref(fresh, lambda _: turn.leave())
        may_outlast_caller = turn.safety_net is None or caller.f_code.co_flags & CO_GENERATOR
        if may_outlast_caller and (request := pool_request(caller)):
            turn.scope = (request, caller)
        return turn

    def _begin(self, turn: Turn) -> Job:
        if turn.safety_net is None:
            self.entered.append(turn)
        return Job(turn.tickets[-1].record(), turn)

    def forget(self, turn: Turn) -> None:
        if turn in self.entered:
            self.entered.remove(turn)


@lru_cache(maxsize=1024)
def _label(path: str | None, module: str | None, name: str) -> bytes:
    return to_label(qualified({"__file__": path, "__name__": module or "?"}, name), FUNCTION_BYTES)
