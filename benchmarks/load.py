"""What a job costs as the queue or the number of keys grows. Each function wants a process of its own."""

import asyncio
import itertools
import os
import resource
from pathlib import Path

import psutil

from serialjobs import serialized, submit

from .timing import cost, now, repeated

DESCRIPTORS = 128


@serialized("key:{key}")
def _echo(key, value=None):
    return value


def _limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))


def _check(futures):
    if [future.result() for future in futures] != list(range(len(futures))):
        raise AssertionError("a submitted job gave another's result")


def _cost_per_job(count, submit_all, effort):
    """From the first submission to the last result. A short queue is filled and drained many times."""
    _limit_descriptors()
    _check(submit_all(1))
    jobs, began = 0, now()
    while (spent := now() - began) < 5 * effort.burst:
        _check(submit_all(count))
        jobs += count
    return spent / jobs


def one_key(count, effort):
    def submit_all(count):
        with serialized("key:0"):  # so that all of them are queued before the first one runs
            return [submit(_echo, 0, number) for number in range(count)]

    return _cost_per_job(count, submit_all, effort)


def a_key_each(count, effort):
    return _cost_per_job(count, lambda count: [submit(_echo, n, n) for n in range(count)], effort)


def _memory():
    """The process's private pages, and the scratch files, which are in RAM too."""
    pages = psutil.Process().memory_info()
    files = sum(path.stat().st_size for path in Path(os.environ["SERIALJOBS_DIR"]).iterdir())
    return pages.rss - pages.shared + files


def bytes_per_waiting_job(count):
    _limit_descriptors()
    with serialized("key:0"):
        before = _memory()
        futures = [submit(_echo, 0, number) for number in range(count)]
        return (_memory() - before) / len(futures)


def beside_active_keys(count, effort):
    """The cost of calls on free keys, while a task holds each of so many others."""

    async def hold(key, everyone):
        async with serialized(f"held:{key}"):
            await everyone.wait()
            await everyone.wait()

    async def measure():
        everyone = asyncio.Barrier(count + 1)
        async with asyncio.TaskGroup() as holders:
            for key in range(count):
                holders.create_task(hold(key, everyone))
            await everyone.wait()
            keys = itertools.cycle(range(1000))
            figure = cost(repeated(lambda: _echo(next(keys))), 5 * effort.burst)
            await everyone.wait()
        return figure

    return asyncio.run(measure())
