"""Processes, connections and servers that end."""

import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import wait

import psutil
import pytest
from support.postgres import PASSWORD
from support.waiting import PATIENCE, held, in_thread, listed, until
from test_cli_cancel import UNDER_A_SHELL, WORKER, has_ended

from serialjobs import (
    SerialJobsError,
    SetupError,
    TurnLost,
    active_jobs,
    current_job,
    serialized,
    submit,
)

pytestmark = pytest.mark.postgres


@serialized("k")
def token():
    return current_job().fencing_token


def test_a_killed_holder_frees_its_key(programs):
    holder = programs.holder("k")
    waiter = programs.job("k")
    listed("k", 2)
    holder.kill()
    waiter.expect("running")


def test_a_killed_waiter_leaves_the_queue_and_lets_nobody_in(programs):
    holder = programs.holder("k")
    doomed = programs.job("k")
    listed("k", 2)
    last = programs.job("k")
    listed("k", 3)
    doomed.kill()
    assert [(job.pid, job.state) for job in listed("k", 2)] == [
        (holder.pid, "running"),
        (last.pid, "waiting"),
    ]
    holder.tell()
    last.expect("running")


def in_block(body):
    with serialized("k"):
        body()


async def in_async_block(body):
    async with serialized("k"):
        body()


@serialized("k")
async def in_async_call(body):
    body()


CALLERS = {
    "plain": lambda body: serialized("k")(body)(),
    "with": in_block,
    "async": lambda body: asyncio.run(in_async_call(body)),
    "async with": lambda body: asyncio.run(in_async_block(body)),
    "submit": lambda body: submit(serialized("k")(body)).result(PATIENCE),
    "nested": lambda body: in_block(lambda: in_block(body)),
}


@pytest.mark.parametrize("looks", [True, False], ids=["looking", "unaware"])
@pytest.mark.parametrize("caller", CALLERS)
def test_a_terminated_connection_ends_the_call_with_turn_lost(server, caplog, caller, looks):
    def body():
        assert not current_job().cancel_requested
        server.terminate(*server.lockers())
        if looks:
            assert current_job().cancel_requested

    with pytest.raises(TurnLost, match=r"lost its turn on 'k'") as caught:
        CALLERS[caller](body)
    assert "lost its turn" in caplog.text
    assert PASSWORD not in caplog.text + str(caught.value)
    assert token()


def test_the_error_of_a_body_that_lost_its_turn_is_not_replaced(server):
    with pytest.raises(ZeroDivisionError), serialized("k"):
        server.terminate(*server.lockers())
        raise ZeroDivisionError


def test_run_ends_a_command_that_has_lost_its_turn(server, programs):
    command = "import os; print(os.getpid(), flush=True); input()"
    wrapper = programs.cli("run", "k", "--", sys.executable, "-c", command)
    pid = int(wrapper.read())
    server.terminate(*server.lockers())
    wrapper.finish(75)
    assert "TurnLost" in wrapper.stderr
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_waiter_whose_connection_ends_gets_an_error_and_the_next_keeps_its_place(server, programs):
    holder = programs.holder("k")
    first, second = submit(token), submit(token)
    server.terminate(*server.lockers(granted=False))
    with pytest.raises(SetupError, match="ended during the wait"):
        first.result(PATIENCE)
    until(lambda: server.lockers(granted=False))
    assert not second.done()
    holder.tell()
    assert second.result(PATIENCE)


def test_a_call_that_loses_its_first_key_while_it_waits_for_the_second_does_not_run(server, programs):
    programs.holder("b")
    foreign = set(server.lockers())
    both = in_thread(serialized("a", "b")(lambda: pytest.fail("it ran")))
    listed("b", 2)
    server.terminate(*until(lambda: len(own := set(server.lockers()) - foreign) == 1 and own))
    with pytest.raises(SetupError, match="'a' ended during the wait"):
        both.result(PATIENCE)


def test_a_job_never_starts_beside_a_lost_one_of_its_own_process(server):
    with pytest.raises(TurnLost), serialized("k"):
        lost = server.lockers()
        sibling = submit(token)
        server.terminate(*lost)
        until(server.lockers, "the server to grant the sibling's lock")
        assert not wait([sibling], 0.2).done
    assert sibling.result(PATIENCE)


def test_idle_connections_that_have_ended_are_replaced(server):
    with serialized("a", "b", "c"):
        pass
    server.terminate(*server.sessions())
    assert token()


@pytest.mark.parametrize("mode", ["fast", "immediate"], ids=["restart", "crash"])
def test_a_restart_fails_the_holder_and_the_waiters_and_the_token_still_rises(server, programs, mode):
    with pytest.raises(TurnLost), serialized("k") as job:
        waiter = programs.job("k")
        listed("k", 2)
        before = job.fencing_token
        server.stop(mode)
        try:
            assert job.cancel_requested
            waiter.expect("SetupError")
        finally:
            server.start()
        after = programs.script("with serialized('k') as job: say(job.fencing_token)")
        assert int(after.read()) > before == job.fencing_token


def test_waiting_submissions_all_fail_when_the_server_is_gone(server, programs):
    programs.holder("k")
    futures = [submit(token) for _ in range(100)]
    server.stop("immediate")
    try:
        assert {type(future.exception(PATIENCE)) for future in futures} == {SetupError}
    finally:
        server.start()


def test_a_token_is_had_only_while_every_key_is_held(server):
    assert token() < token()
    with held("k") as running:
        waiting = submit(token)
        with pytest.raises(SerialJobsError, match="only while it runs"):
            _ = waiting.job.fencing_token
    assert waiting.result(PATIENCE)
    with pytest.raises(SerialJobsError, match="only while it runs"):
        _ = running.fencing_token
    for position in (0, 1):
        with pytest.raises(TurnLost), serialized("a", "b") as job:
            server.terminate(sorted(server.lockers())[position])
            _ = job.fencing_token
            pytest.fail("it got a token")


def test_a_paused_holder_keeps_its_turn(programs):
    holder = programs.holder("k")
    holder.signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError), serialized("k", timeout=0.5):
        pass
    holder.signal(signal.SIGCONT)
    holder.tell()
    holder.expect("done")


def test_a_forked_child_neither_ends_nor_keeps_its_parents_connection(programs):
    parent = programs.script("""
        with serialized("k") as job:
            if not (child := os.fork()):
                with serialized("own"):
                    pass
                sys.exit()
            os.waitpid(child, 0)
            job.report("alive")
            if not os.fork():
                say("forked")
                hear()
                os._exit(0)
            say(job.cancel_requested)
            time.sleep(1000)
    """)
    assert {parent.read(), parent.read()} == {"forked", "False"}
    assert [job.message for job in active_jobs("k")] == ["alive"]
    parent.kill()
    listed("k", 0)


def test_connecting_goes_on_while_another_thread_forks_and_no_child_keeps_a_key(programs):
    parent = programs.script("""
        import warnings
        warnings.simplefilter("ignore")
        done = threading.Event()

        def fork():
            for _ in range(200):
                if not os.fork():
                    os.read(0, 1)
                    os._exit(0)
                if done.wait(0.002):
                    break

        threading.Thread(target=fork).start()
        with serialized(*"abcde"):
            done.set()
            say("running")
            time.sleep(1000)
    """).expect("running")
    assert len(active_jobs()) == 5
    parent.kill()
    until(lambda: not active_jobs())


def test_a_fork_leaves_alone_the_file_that_took_a_broken_connections_number(server, programs, tmp_path):
    program = programs.script(
        """
        with serialized("k") as job:
            say("running")
            hear()
            job.report("finds out")
            files = [open(sys.argv[1], "ab", buffering=0) for _ in range(5)]
            if not os.fork():
                say(sum(file.write(b".") for file in files))
                os._exit(0)
        """,
        tmp_path / "file",
    ).expect("running")
    server.terminate(*server.lockers())
    program.tell()
    program.expect("5")


def test_no_thread_stays_once_the_jobs_are_over():
    with held("k"):
        futures = [submit(token) for _ in range(3)]
    assert all(future.result(PATIENCE) for future in futures)
    until(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("serialjobs")])


def test_a_lost_turn_ends_the_commands_descendants_too(programs, server):
    command = programs.script(WORKER, prefix=UNDER_A_SHELL)
    worker = psutil.Process(int(command.read()))
    server.sql("select pg_terminate_backend(pid) from pg_locks where locktype = 'advisory' and objsubid = 1")
    command.expect("cleaning up").finish(75)
    assert has_ended(worker)
