"""The functions that stand in for a decorated one.

An interrupt can land inside `finally`, before the release. So a release can be repeated, and is tried a
second time on the way out of any exception: one Ctrl-C cannot spoil both.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ._spec import Spec

SPEC = "__serialjobs__"  # the attribute by which `submit` knows a decorated function


def wrap(spec: Spec) -> Callable[..., Any]:
    wrapper = _async_wrapper(spec) if spec.is_async else _plain_wrapper(spec)
    spec.wrapper = functools.update_wrapper(wrapper, spec.function)
    setattr(wrapper, SPEC, spec)
    return wrapper


def _plain_wrapper(spec: Spec) -> Callable[..., Any]:
    def serialized_call(*args: Any, **kwargs: Any) -> Any:
        turn = spec.new_turn(args, kwargs)
        try:
            turn.take()
            result = spec.function(*args, **kwargs)
            turn.leave()
        except BaseException:
            try:
                turn.leave()
            finally:
                turn.leave()
            raise
        turn.raise_if_lost()
        if isinstance(result, spec.deferred):
            raise spec.refuse(result)
        return result

    return serialized_call


def _async_wrapper(spec: Spec) -> Callable[..., Any]:
    async def serialized_call(*args: Any, **kwargs: Any) -> Any:
        turn = spec.new_turn(args, kwargs)
        try:
            await turn.take_async()
            result = await spec.function(*args, **kwargs)
            await turn.leave_async()
        except BaseException as error:
            try:
                if not isinstance(error, GeneratorExit):
                    await turn.leave_async()
            finally:
                turn.leave_soon()
            raise
        turn.raise_if_lost()
        return result

    return serialized_call
