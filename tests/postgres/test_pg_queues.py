"""Queues that span processes, on a few connections."""

import asyncio
import pickle
import socket
import sys
import threading
import time

import pytest
from support import history
from support.waiting import PATIENCE, held, in_thread, listed, until

from serialjobs import (
    JobCancelled,
    QueueFull,
    SerialJobsError,
    WaitTimeout,
    active_jobs,
    configure,
    serialized,
    submit,
)

pytestmark = pytest.mark.postgres

SUBMITTER = """
    from support.history import note
    job = serialized("k")(lambda number: note(sys.argv[1], sys.argv[2], number) or say("running") or hear())
    futures = [submit(job, number) for number in range(int(sys.argv[3]))]
    say("submitted")
"""


@pytest.fixture
def few_connections(server):
    """The server refuses this process more than eight at a time, and the test fails if it ever has to."""
    log = server.home / "log"
    before = log.stat().st_size
    with server.role("thrifty", "connection limit 8") as url:
        configure(url=url)
        yield
    assert b"too many connections" not in log.read_bytes()[before:]


@pytest.mark.parametrize("kind", ["threads", "submissions", "tasks"])
def test_a_thousand_waiters_need_a_few_connections(few_connections, kind):
    ran = []

    @serialized("k")
    def work(number):
        ran.append(number)

    async def in_task(number):
        async with serialized("k"):
            ran.append(number)

    async def tasks():
        await asyncio.gather(*map(in_task, range(1000)))

    with held("k"):
        if kind == "tasks":
            futures = [in_thread(asyncio.run, tasks())]
        else:
            futures = [(in_thread if kind == "threads" else submit)(work, number) for number in range(1000)]
        listed("k", 1001)
    for future in futures:
        future.result(PATIENCE)
    assert (sorted(ran) if kind == "threads" else ran) == list(range(1000))


@pytest.mark.parametrize(
    ("option", "error", "admitted"), [({"timeout": 0.3}, WaitTimeout, 0), ({"max_waiting": 1}, QueueFull, 1)]
)
def test_a_crowd_that_is_turned_away_needs_a_few_connections(few_connections, option, error, admitted):
    with held("k"):
        callers = [in_thread(serialized("k", **option)(lambda: None)) for _ in range(500)]
        until(lambda: sum(caller.done() for caller in callers) == 500 - admitted)
    assert [type(caller.exception(PATIENCE)) for caller in callers].count(error) == 500 - admitted


def test_a_crowd_under_run_needs_a_few_connections(few_connections, programs):
    crowd = programs.directory / "crowd.py"
    crowd.write_text(
        "import threading, serialjobs\n"
        "work = serialjobs.serialized('k')(lambda: None)\n"
        "threads = [threading.Thread(target=work) for _ in range(50)]\n"
        "with serialjobs.serialized('k'):\n"
        "    for thread in threads: thread.start()\n"
        "    while len(serialjobs.active_jobs('k')) < 51: pass\n"
    )
    wrapper = programs.cli("run", "outer", "--", sys.executable, crowd)
    wrapper.finish()
    assert wrapper.stderr == ""


def test_connections_are_reused_even_after_timeouts_and_spare_ones_are_closed(server):
    with serialized(*"abcdefghij"):
        assert len(server.lockers()) == 10
    before = until(lambda: len(sessions := server.sessions()) == 3 and sessions)
    with held("k"):
        for _ in range(20):
            with pytest.raises(WaitTimeout), serialized("k", timeout=0):
                pass
            assert not server.lockers(granted=False)
    assert server.sessions() == before


def test_processes_with_backlogs_take_turns_and_each_keeps_its_order(programs, tmp_path):
    path = tmp_path / "order"
    with held("k"):
        first, second, late = (
            programs.script(SUBMITTER, path, name, count).expect("submitted")
            for name, count in (("first", 3), ("second", 3), ("late", 1))
        )
        until(lambda: programs.cli("list", "k").finish()[0].startswith("8 jobs"))
        assert "2 more waiting in this process" in "".join(programs.cli("list", "k").finish())
    for program, others in zip(
        (first, second, late, first, second, first, second), (3, 3, 2, 2, 2, 1, 0), strict=True
    ):
        program.expect("running")
        listed("k", others + 1)
        program.tell()
    expected = ["first 0", "second 0", "late 0", "first 1", "second 1", "first 2", "second 2"]
    assert path.read_text().splitlines() == expected


def test_a_process_with_an_endless_backlog_starves_nobody(programs, tmp_path):
    programs.script("""
        @serialized("k")
        def again():
            submit(again)
        for _ in range(20):
            submit(again)
        say("busy")
        hear()
    """).expect("busy")
    for place in range(20):
        with serialized("k", timeout=PATIENCE), history.recorded(tmp_path / "history", "k", place):
            pass
    assert len(history.check(tmp_path / "history")["k"]) == 20


def test_other_processes_never_see_a_backlog_as_an_empty_queue(programs):
    with held("k"):
        busy = programs.script("""
            job = serialized("k")(lambda: None)
            futures = [submit(job) for _ in range(300)]
            submit(serialized("k")(lambda: say("last") or hear()))
            say("submitted")
        """).expect("submitted")
    last = in_thread(busy.read)
    while not last.done():
        assert active_jobs("k")


@pytest.mark.parametrize("limit", [1, 3])
def test_max_waiting_holds_when_processes_ask_at_once(programs, limit):
    source = f"""
        job = serialized("k", max_waiting={limit})(lambda: None)
        while hear():
            try:
                future = submit(job)
            except QueueFull:
                say("full")
            else:
                say("waiting")
                future.result()
    """
    askers = [programs.script(source) for _ in range(5)]
    for _ in range(5):
        with held("k"):
            for asker in askers:
                asker.tell("go")
            assert [asker.read() for asker in askers].count("waiting") == limit
        listed("k", 0)


def test_max_waiting_counts_the_jobs_that_wait_inside_another_process(programs):
    with held("k"):
        programs.script("""
            job = serialized("k", max_waiting=3)(lambda: None)
            futures = [submit(job) for _ in range(3)]
            say("submitted")
        """).expect("submitted")
        with pytest.raises(QueueFull, match="3 more are ahead"):
            submit(serialized("k", max_waiting=3)(lambda: None))
        admitted = submit(serialized("k", max_waiting=4)(lambda: "ran"))
    assert admitted.result(PATIENCE) == "ran"


def test_cancel_from_another_process_reaches_one_waiter_and_not_the_next(programs):
    with held("k"):
        program = programs.script("""
            futures = [submit(serialized("k")(lambda: "ran")) for _ in range(2)]
            say("submitted")
            say(type(futures[0].exception()).__name__)
            say(futures[1].result())
        """).expect("submitted")
        first = listed("k", 2)[1]
        assert first.cancel()
        program.expect("JobCancelled")
        assert not first.cancel()
    program.expect("ran")


def test_cancelling_the_first_key_from_another_process_ends_the_wait_for_the_second(programs):
    programs.holder("b")
    both = in_thread(serialized("a", "b")(lambda: pytest.fail("it ran")))
    listed("b", 2)
    programs.script("say(active_jobs('a')[0].cancel())").expect("True")
    with pytest.raises(JobCancelled):
        both.result(PATIENCE)


def test_a_cancel_that_names_no_job_ends_no_wait(server):
    with held("k"):
        waiter = submit(serialized("k")(lambda: "ran"))
        began = "select waitstart from pg_locks where not granted and waitstart is not null"
        before = until(lambda: server.sql(began))
        server.sql("select pg_cancel_backend(%s)", *server.lockers(granted=False))
        until(lambda: server.sql(began) not in ([], before))
    assert waiter.result(PATIENCE) == "ran"


def test_a_listing_shows_the_host_and_only_the_owner_steers_a_running_job(programs):
    holder = programs.holder("k")
    [job] = active_jobs("k")
    assert (job.host, job.pid) == (socket.gethostname(), holder.pid)
    for attempt in (lambda: job.report("mine"), lambda: job.cancel_requested, lambda: job.fencing_token):
        with pytest.raises(SerialJobsError, match="only its own process"):
            attempt()


def test_a_job_that_waits_inside_its_process_cannot_be_reached_from_another(programs):
    with held("k"):
        futures = [submit(serialized("k")(lambda: None)) for _ in range(2)]
        programs.script(f"""
            import pickle
            job = pickle.loads({pickle.dumps(futures[1].job)!r})
            for attempt in (job.cancel, job.wait):
                try:
                    attempt()
                except SerialJobsError as error:
                    say("waits inside its own process" in str(error))
        """).expect("True", "True")


@pytest.mark.parametrize("size", [2, 4])
def test_a_ring_of_processes_that_closes_at_once_has_one_deadlock_error(programs, size):
    source = """
        while hear():
            try:
                with serialized(sys.argv[1]):
                    say("holding")
                    hear()
                    with serialized(sys.argv[2]):
                        pass
                say("done")
            except DeadlockError:
                say("deadlock")
    """
    ring = [programs.script(source, number, (number + 1) % size) for number in range(size)]

    def go():
        for program in ring:
            program.tell("go")
        return sorted(program.read() for program in ring)

    for _ in range(3):
        assert go() == ["holding"] * size
        assert go() == ["deadlock"] + ["done"] * (size - 1)


def test_a_deadlock_is_found_among_more_waits_than_one_label_holds(server, programs):
    keys = [f"held {number:02}" for number in range(30)]
    other = programs.script(f"""
        with serialized("other"):
            say("holding")
            hear()
            with serialized({keys[-1]!r}):
                pass
    """).expect("holding")

    @serialized(*keys)
    def nest():
        with serialized("other"):
            return "ran"

    nested = in_thread(nest)
    pages = "select count(*) from pg_stat_activity where query like '/*serialjobs page%'"
    until(lambda: server.sql(pages) == [(2,)])
    other.tell()
    other.finish(1)
    assert "DeadlockError" in other.stderr
    assert nested.result(PATIENCE) == "ran"


def test_a_task_never_talks_to_the_server_on_its_loop(monkeypatch):
    from serialjobs._postgres.session import Session

    talkers, send = set(), Session.send
    monkeypatch.setattr(Session, "send", lambda *args: (talkers.add(threading.get_ident()), send(*args)))

    @serialized("j", "k")
    async def work():
        await asyncio.sleep(0)

    async def main(job):
        for waiting in (work(), job.wait_async()):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.05)
        async with serialized("j"):
            pass
        return threading.get_ident()

    with held("k") as job:
        loop_thread = asyncio.run(main(job))
    assert talkers
    assert loop_thread not in talkers


def test_tasks_cancelled_at_any_moment_leave_nothing_at_the_server(server, programs):
    programs.holder("k")

    @serialized("j", "k")
    async def work():
        pytest.fail("it ran")

    async def main():
        for step in range(150):
            task = asyncio.create_task(work())
            await asyncio.sleep(0)
            time.sleep(step % 30 / 10_000)
            for _ in range(step // 30):
                await asyncio.sleep(0.0001)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()

    asyncio.run(main())
    until(lambda: len(server.lockers()) == 1 and not server.lockers(granted=False))
    until(lambda: not server.sql("select 1 from pg_stat_activity where query like '/*serialjobs page%'"))


def test_a_crowd_of_tasks_needs_no_crowd_of_threads():
    @serialized("k", max_waiting=1)
    async def work():
        pass

    async def main():
        tasks = [asyncio.create_task(work()) for _ in range(600)]
        counts = []
        while sum(not task.done() for task in tasks) > 1:
            counts.append(threading.active_count())
            await asyncio.sleep(0.005)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return max(counts)

    before = threading.active_count()
    with held("k"):
        assert asyncio.run(main()) - before < 150
