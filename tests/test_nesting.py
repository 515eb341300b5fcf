"""Promise 5: a job excludes itself, and only itself."""

import asyncio
import contextlib
import contextvars
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.waiting import PATIENCE, in_thread, listed, until

from serialjobs import WaitTimeout, active_jobs, current_job, serialized

pytestmark = pytest.mark.both_backends


@serialized("k", timeout=0)
def if_free():
    return current_job().id


@serialized("k", timeout=0)
async def if_free_async():
    return current_job().id


def test_a_nested_call_runs_at_once_as_the_same_job(programs):
    with serialized("k") as job:
        programs.job("k")
        listed("k", 2)
        assert if_free() == job.id
        with serialized("other", "k", max_waiting=0):
            assert (current_job().key, if_free()) == ("other", job.id)
        assert current_job() == job == active_jobs("k")[0]
    assert current_job() is None


def test_a_task_nests_async_and_plain_calls():
    async def main():
        async with serialized("k") as job:
            assert await if_free_async() == if_free() == job.id

    asyncio.run(main())


def test_a_thread_that_inherits_the_context_is_another_job():
    with serialized("k"):
        assert isinstance(in_thread(contextvars.copy_context().run, if_free).exception(), WaitTimeout)
        assert in_thread(contextvars.copy_context().run, current_job).result() is None


def test_a_task_that_a_job_starts_is_another_job():
    async def main():
        async with serialized("k"):
            with pytest.raises(WaitTimeout):
                await asyncio.create_task(if_free_async())
            with pytest.raises(WaitTimeout):
                await asyncio.to_thread(if_free)

    asyncio.run(main())


def test_the_next_request_on_a_pool_thread_is_another_job():
    """A web framework runs the two halves of a dependency wherever it likes, each in a copied context."""
    block = contextlib.ExitStack()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(contextvars.copy_context().run, block.enter_context, serialized("k")).result()
        second = pool.submit(contextvars.copy_context().run, serialized("k")(current_job))
        listed("k", 2)
        block.close()
        assert second.result(PATIENCE) != first


def test_a_context_that_outlives_its_job_holds_nothing(programs):
    with serialized("k"):
        context = contextvars.copy_context()
    programs.holder("k")
    with pytest.raises(WaitTimeout):
        context.run(if_free)


def test_the_turn_lasts_until_the_last_of_two_interleaved_blocks_ends():
    def rows():
        with serialized("k"):
            yield

    first, second = rows(), rows()
    next(first)
    next(second)
    first.close()
    assert isinstance(in_thread(if_free).exception(), WaitTimeout)
    second.close()
    assert active_jobs() == []


def test_one_block_object_serves_many_threads_and_recursion():
    guard, inside = serialized("k"), []

    def work(name):
        with guard, guard, contextlib.ExitStack() as stack:
            stack.enter_context(guard)
            inside.append(name)
            assert active_jobs("k")[0] == current_job()
            assert inside.pop() == name and not inside

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))
    assert active_jobs() == []


def test_a_helper_that_its_holder_waits_for_is_warned_about_early(caplog):
    with serialized("k") as job:
        helper = in_thread(contextvars.copy_context().run, serialized("k")(current_job))
        until(lambda: caplog.messages)
        assert f"job {job.id}" in caplog.text
        assert float(caplog.messages[0].split()[1]) < 60
    helper.result(PATIENCE)


@pytest.mark.parametrize("manner", ["generator", "by hand"])
def test_the_next_request_of_a_pool_that_shares_one_context_is_another_job(manner):
    def rows():
        with serialized("k") as job:
            yield job.id
            yield if_free()

    def request():
        job = next(generator) if manner == "generator" else stack.enter_context(serialized("k")).id
        assert if_free() == job
        return job

    generator, stack = rows(), contextlib.ExitStack()
    with ThreadPoolExecutor(1) as pool, stack, contextlib.closing(generator):
        job = pool.submit(request).result()
        assert isinstance(pool.submit(if_free).exception(), WaitTimeout)
        assert pool.submit(current_job).result() is None
        if manner == "generator":  # which is still inside its own block, whoever resumes it
            assert pool.submit(next, generator).result() == job


def test_a_block_entered_by_hand_may_end_inside_a_with_on_the_same_object():
    guard, stack = serialized("k"), contextlib.ExitStack()
    stack.enter_context(guard)
    with guard:
        stack.close()
        assert len(active_jobs()) == 1
    assert active_jobs() == []


def test_a_task_that_starts_its_successor_keeps_no_chain_of_turns():
    @serialized("k")
    async def again(left, done):
        if left:
            tasks[:] = [asyncio.create_task(again(left - 1, done))]
        else:
            gc.collect()
            done.set_result(sum(type(thing).__name__ == "Turn" for thing in gc.get_objects()))

    async def count(length):
        done = asyncio.Future()
        await again(length, done)
        turns = await done
        await asyncio.gather(*tasks)
        return turns

    tasks = []
    assert asyncio.run(count(0)) + 10 > asyncio.run(count(50))


def test_a_block_stays_open_when_its_exit_stack_is_dropped():
    guard = serialized("k")
    job = contextlib.ExitStack().enter_context(guard)
    gc.collect()
    assert active_jobs() == [job]
    guard.__exit__(None, None, None)
    assert active_jobs() == []
