"""Seeing and steering jobs."""

import asyncio
import math
import os
import pickle
import threading
import time

import pytest
from support.waiting import PATIENCE, held, in_thread, listed, until

from serialjobs import JobCancelled, WaitTimeout, active_jobs, current_job, serialized, submit

pytestmark = [pytest.mark.both_backends, pytest.mark.usefixtures("no_second_looks")]


@serialized("k")
def describe():
    return current_job(), active_jobs("k")[0]


def test_a_job_describes_itself_and_is_listed_the_same():
    before = time.time()
    for job in describe():
        assert (job.key, job.function, job.state) == ("k", "test_jobs.describe", "running")
        assert (job.pid, job.thread) == (os.getpid(), threading.current_thread().name)
        assert before <= job.queued_at <= job.started_at <= time.time()
        assert (job.progress, job.message, job.cancel_requested) == (None, None, False)
        assert pickle.loads(pickle.dumps(job)) == job


def test_the_listing_goes_key_by_key_and_running_first(programs):
    holders = {key: programs.holder(key) for key in "ba"}
    waiter = programs.job("a")
    listed("a", 2)
    assert [(job.key, job.pid, job.state, job.started_at is None) for job in active_jobs()] == [
        ("a", holders["a"].pid, "running", False),
        ("a", waiter.pid, "waiting", True),
        ("b", holders["b"].pid, "running", False),
    ]
    assert active_jobs("c") == []


def test_wait_returns_when_that_job_is_over_and_not_before(programs):
    holder = programs.holder("k")
    waiter = programs.job("k")
    running, waiting = listed("k", 2)
    with pytest.raises(WaitTimeout, match=f"job {running.id}"):
        running.wait(0.05)
    watchers = [in_thread(running.wait), in_thread(asyncio.run, running.wait_async())]
    later = in_thread(waiting.wait)
    assert len(active_jobs()) == 2
    holder.tell()
    assert [watcher.result(PATIENCE) for watcher in watchers] == [None, None]
    waiter.expect("running")
    assert not later.done()
    waiter.tell()
    later.result(PATIENCE)


def test_wait_for_a_job_of_this_process():
    with held("k") as job:
        watcher = in_thread(job.wait)
        with pytest.raises(WaitTimeout):
            asyncio.run(job.wait_async(0.05))
    watcher.result(PATIENCE)


def test_cancelling_another_processs_waiter(programs):
    with serialized("k"):
        waiter = programs.job("k")
        job = listed("k", 2)[1]
        behind = programs.job("k")
        listed("k", 3)
        assert job.cancel()
        waiter.expect("JobCancelled")
    behind.expect("running")


def test_another_process_cancels_a_task_and_a_submission(programs):
    with held("k"):
        for start in (
            lambda: in_thread(asyncio.run, serialized("k")(asyncio.sleep)(0)),
            lambda: submit(describe),
        ):
            future = start()
            programs.script("""
                from support.waiting import listed
                listed("k", 2)[1].cancel()
            """).finish()
            assert isinstance(future.exception(PATIENCE), JobCancelled)
            until(lambda: programs.script("say(len(active_jobs()))").finish() == ["1"])


def test_cancelling_a_running_job_only_asks(programs):
    worker = programs.script("""
        from support.waiting import until
        with serialized("k") as job:
            say(job.cancel_requested)
            say(until(lambda: job.cancel_requested))
            hear()
    """).expect("False")
    assert active_jobs("k")[0].cancel()
    worker.expect("True")
    assert active_jobs("k")[0].state == "running"


def test_cancelling_a_call_by_the_key_that_it_holds_ends_its_wait_for_the_next():
    with held("b"):
        caller = in_thread(serialized("a", "b")(pytest.fail))
        listed("b", 2)
        active_jobs("a")[0].cancel()
        assert isinstance(caller.exception(PATIENCE), JobCancelled)


def test_a_report_reaches_other_processes_under_each_key(programs):
    with serialized("a", "b") as job:
        job.report("заказ 3 из 4", 0.75)
        other = programs.script("say(ascii([(job.message, job.progress) for job in active_jobs()]))")
        assert other.finish() == [ascii([("заказ 3 из 4", 0.75)] * 2)]
        job.report("x" * 1000)
        assert (current_job().message[-2:], current_job().progress) == ("x…", None)


@pytest.mark.parametrize("progress", [-0.1, 50, math.nan])
def test_progress_is_from_0_to_1(progress):
    with serialized("k") as job, pytest.raises(ValueError, match="from 0 to 1"):
        job.report("", progress)


def test_a_stale_job_never_touches_a_later_one():
    stale, _ = describe()
    with serialized("k") as later:
        assert not stale.cancel()
        stale.report("stale", 1)
        stale.wait(0)
        assert (later.cancel_requested, current_job().message) == (False, None)
