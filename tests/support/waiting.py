"""Waiting on state."""

import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

from serialjobs import active_jobs, serialized

PATIENCE = 60  # seconds after which something that should happen at once counts as a hang


def until(condition, what=None):
    """Return the condition's value once it is true."""
    deadline = time.monotonic() + PATIENCE
    pause = 0.0005
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"gave up waiting for {what or condition}; jobs: {active_jobs()[:20]}"
        )
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return value


def listed(key, count):
    """Return the key's jobs once there are exactly this many, each with its place in the queue."""
    jobs = []

    def reached():
        jobs[:] = active_jobs(key)
        return len(jobs) == count

    until(reached, f"{count} jobs on {key!r}")
    return jobs


def in_thread(function, *args, **kwargs):
    """Call the function on a new thread, and return a future for its outcome."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def held(key):
    """Another thread has the key's turn for the length of the block. Gives its job."""
    started, finish = Future(), threading.Event()

    def hold():
        with serialized(key) as job:
            started.set_result(job)
            finish.wait()

    holder = in_thread(hold)
    until(lambda: started.done() or (holder.done() and holder.result()))
    try:
        yield started.result()
    finally:
        finish.set()
        holder.result(PATIENCE)
