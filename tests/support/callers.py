"""For scripts: one job on the key "k" by each kind of caller, and one that says how it fared."""

import asyncio
import os
import sys

from serialjobs import SerialJobsError, serialized, submit

from . import internals


def by_call(body, **options):
    return serialized("k", **options)(lambda: body())()


def by_block(body, **options):
    with serialized("k", **options):
        return body()


def by_task(body, **options):
    @serialized("k", **options)
    async def job():
        return body()

    return asyncio.run(job())


def by_submit(body, **options):
    return submit(serialized("k", **options)(lambda: body())).result()


CALLERS = {"call": by_call, "with": by_block, "async": by_task, "submit": by_submit}


def _say(line):
    os.write(1, f"{line}\n".encode())


def attempt(caller="call", **options):
    """Says `ran`, or the error."""
    try:
        CALLERS[caller](lambda: _say("ran"), **options)
    except SerialJobsError as error:
        _say(f"{type(error).__name__}: {error}")


def hold(caller="call"):
    """Says `running`, and ends the job when told. Only a real wake-up ends its wait."""
    internals.never_look_unwoken()
    CALLERS[caller](lambda: (_say("running"), sys.stdin.readline()))
