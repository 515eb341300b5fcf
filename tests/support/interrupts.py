"""Calls in a loop, each time until a real signal raises KeyboardInterrupt at some instant."""

import asyncio
import os
import random
import signal
import sys
import time
import traceback

from serialjobs import active_jobs, current_job, serialized, submit

from . import internals
from .puppets import promptly


def endure(caller, path, times):
    internals.never_look_unwoken()
    record = os.open(path, os.O_WRONLY | os.O_APPEND)
    pid = os.getpid()

    def body():
        job = current_job().id
        # One write, which no interrupt can split; the rival's jobs are the ones that last.
        os.write(record, f"start k {job} {pid}\nend k {job} {pid}\n".encode())

    plain = serialized("k")(lambda: body())

    @serialized("k")
    async def async_call():
        body()

    async def async_with():
        async with serialized("k"):
            body()

    def block():
        with serialized("k"):
            body()

    async def repeat(function):
        while not ignored:
            await function()

    def handle(number, frame):
        # An event loop does not survive every interrupt between its tasks, so there the signal comes again.
        files = [outer.f_code.co_filename for outer, _ in traceback.walk_stack(frame)]
        is_ours = files[0] == __file__ and frame.f_code is not handle.__code__
        if is_ours or any(file.startswith(internals.PACKAGE) for file in files):
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.0002)

    def until_interrupted():
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.00001, 0.001))
        if caller.startswith("async"):
            loop.run_until_complete(repeat(async_with if "with" in caller else async_call))
        while not ignored:
            if caller == "submit":
                submit(plain)
                time.sleep(0.0001)
            else:
                plain() if caller == "call" else block()

    chance, loop = random.Random(1), asyncio.new_event_loop()
    ignored = []  # Python drops an interrupt that lands in a finaliser
    sys.unraisablehook = lambda unraisable: ignored.append(unraisable.exc_type)
    signal.signal(signal.SIGALRM, handle)
    for _ in range(times):
        try:
            until_interrupted()
        except KeyboardInterrupt:
            promptly(lambda: pid not in [job.pid for job in active_jobs("k")], "the place to be given up")
            assert current_job() is None
        assert set(ignored) <= {KeyboardInterrupt}
        ignored.clear()
    print("endured", times)
