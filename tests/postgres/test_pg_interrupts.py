"""An interrupt or a signal handler at step 1, 2, 3 and onward of a call.

At that step a bystander takes another key, and with it any session that is free to be had. Afterwards
the server must show the bystander's lock and no other: no session was left locked, or given to two jobs.
"""

import os
import sys
import threading
from collections import Counter
from contextlib import suppress

import pytest
from support.waiting import PATIENCE, held, in_thread, until

import serialjobs
from serialjobs import DeadlockError, WaitTimeout, active_jobs, serialized, submit

pytestmark = pytest.mark.postgres

BACKEND = os.path.join(os.path.dirname(serialjobs.__file__), "_postgres")


@serialized("k")
def work():
    pass


def finds_the_key_free(watched):
    def body():
        with serialized("k") as job:
            job.report("working")

    watched(body)


def times_out(watched):
    with held("k"), suppress(WaitTimeout):
        watched(serialized("j", "k", timeout=0.01, max_waiting=5)(lambda: None))


def hands_over(watched):
    """To submissions of its own process, of which the first is withdrawn."""
    futures = []

    def body():
        with serialized("k"):
            futures.extend(submit(work) for _ in range(3))
            futures[0].cancel()

    try:
        watched(body)
    finally:
        for future in futures[1:]:
            future.result(PATIENCE)


def interrupt():
    raise KeyboardInterrupt


def call_the_same_key():
    with suppress(DeadlockError, WaitTimeout), serialized("k", timeout=0):
        active_jobs()


class Trial:
    def __init__(self, fault=None, step=None):
        self.fault, self.step = fault, step
        self.passes = Counter()
        self.bystander = None
        self.holding, self.finish = threading.Event(), threading.Event()

    def watched(self, action):
        sys.setprofile(self.observe)
        try:
            action()
        finally:
            sys.setprofile(None)

    def observe(self, frame, event, argument):
        """Signal handlers run as a function starts, and after a call into C."""
        if event in ("call", "return", "c_return") and frame.f_code.co_filename.startswith(BACKEND):
            if event == "return" and frame.f_code.co_name.startswith("<"):
                return
            place = (frame.f_code.co_qualname, frame.f_lineno, event)
            self.passes[place] += 1
            if (*place, self.passes[place]) == self.step:
                self.bystander = in_thread(self.stand_by)
                self.holding.wait(0.005)  # it may need a lock that this very step holds
                self.fault()

    @serialized("bystander")
    def stand_by(self):
        self.holding.set()
        self.finish.wait(PATIENCE)


@pytest.mark.parametrize(
    ("story", "fault"),
    [
        (finds_the_key_free, interrupt),
        (times_out, interrupt),
        (hands_over, interrupt),
        (finds_the_key_free, call_the_same_key),
    ],
)
def test_no_session_is_left_locked_or_given_to_two_jobs(server, story, fault):
    import psycopg

    for _ in range(2):  # the first has to connect
        rehearsal = Trial()
        story(rehearsal.watched)
    steps = [(*place, count) for place, last in rehearsal.passes.items() for count in {1, last}]
    struck = 0
    with psycopg.connect(server.url, autocommit=True) as onlooker:
        for step in steps:
            print(step)
            trial = Trial(fault, step)
            try:
                try:
                    story(trial.watched)
                except KeyboardInterrupt as error:
                    trial.error = error  # kept, so that freeing its frames is not what frees the key
                if trial.bystander:
                    struck += 1
                    assert trial.holding.wait(PATIENCE)
                    locks = "select count(*), count(distinct pid) from pg_locks where locktype = 'advisory'"
                    until(lambda: onlooker.execute(locks).fetchone() == (2, 1))  # noqa: B023
                    assert [job.key for job in active_jobs()] == ["bystander"]
            finally:
                trial.finish.set()
            if trial.bystander:
                trial.bystander.result(PATIENCE)
    assert struck > len(steps) / 2 > 20
