"""Servers that cannot be used, and settings that must not matter."""

import logging
import os
import shutil
import socket
import time
import traceback
from contextlib import suppress

import pytest
from support.postgres import PASSWORD, Server, free_port
from support.waiting import PATIENCE, held, in_thread, listed, until

from serialjobs import SerialJobsError, SetupError, active_jobs, configure, serialized, submit

pytestmark = pytest.mark.postgres


@serialized("k")
def work():
    return "ran"


def refusal(url):
    """The message, once every kind of call has been refused."""
    configure(url=url)
    for call in (work, active_jobs, lambda: submit(work)):
        with pytest.raises(SetupError) as caught:
            call()
        assert "s3cret" not in "".join(traceback.format_exception(caught.value))
        assert caught.value.__cause__ is caught.value.__context__ is None
    return str(caught.value)


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize(
    "url",
    [
        "s3cret",
        "mysql://jobs:s3cret@{place}/db",
        "postgresql+psycopg://jobs:s3cret@{place}/db?sslmode=require",
        "postgresql://jobs:s3cret%zz@{place}/db",
        "postgresql://jobs:my@s3cret@{place}/db",
        "postgresql://jobs:s3cret/x@{place}/db",
        "postgresql://jobs:12/s3cret@{place}/db",
        "postgresql://jobs:s3cret",
        "postgresql://jobs:s3cret@{place}/db?unknown=1",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, closed_port):
    assert "not a PostgreSQL URL" in refusal(url.format(place=f"127.0.0.1:{closed_port}"))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://jobs:s3cret@127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:{port}/db?password=s3cret",
        "postgresql://jobs:s3cret@127.0.0.1:{port}/db?connect_timeout=soon",
        "host=127.0.0.1 port={port} dbname=db password=s3cret",
    ],
)
def test_an_unreachable_server_is_named_and_its_password_is_not(url, closed_port, caplog, programs):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "psycopg")
    assert f"cannot use postgresql://127.0.0.1:{closed_port}/db: " in refusal(url.format(port=closed_port))
    command = programs.cli("run", "k", "--", "echo", "ran")
    assert command.finish(1) == []
    assert "SetupError" in command.stderr
    assert "s3cret" not in caplog.text + command.stderr


def test_a_server_that_never_answers_fails_a_crowd_of_callers_together():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        configure(url=f"postgresql://127.0.0.1:{mute.getsockname()[1]}/db?connect_timeout=2")
        for caller in [in_thread(active_jobs) for _ in range(100)]:
            with pytest.raises(SetupError, match="timeout"):
                caller.result(PATIENCE)


def test_a_wrong_password_is_refused(server):
    assert "authentication failed" in refusal(server.url.replace(PASSWORD, "wrong-s3cret"))


def test_a_missing_extra_is_an_error_and_not_the_local_queue(programs):
    program = programs.script("""
        sys.modules["psycopg"] = None
        with serialized("k"):
            say("ran")
    """)
    assert program.finish(1) == []
    assert "SetupError: SERIALJOBS_URL is set, which needs the extra serialjobs[postgres]" in program.stderr


def test_one_machine_imports_nothing_of_postgres(programs, scratch):
    configure(directory=scratch)
    programs.script("""
        submit(serialized("k")(active_jobs)).result()
        say([name for name in sys.modules if "psycopg" in name or "postgres" in name])
    """).expect("[]")


def test_a_standby_is_refused():
    standby = Server()
    try:
        standby.stop()
        (standby.home / "data" / "standby.signal").touch()
        standby.start()
        assert "standby" in refusal(standby.url)
    finally:
        standby.close()


def test_a_server_that_shows_no_activity_is_refused(server):
    with server.role("unseen", "set track_activities = off") as url:
        assert "track_activities" in refusal(url)


@pytest.mark.parametrize("pooling", ["transaction", "session"])
def test_pgbouncer_is_refused(server, programs, pooling):
    pgbouncer = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not pgbouncer:
        pytest.skip("needs pgbouncer")
    port = free_port()
    (server.home / "users").write_text(f'"jobs" "{PASSWORD}"\n')
    (server.home / "pgbouncer.ini").write_text(
        f"[databases]\npostgres = host={server.host} port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"pool_mode = {pooling}\nauth_type = scram-sha-256\nauth_file = {server.home / 'users'}\n"
    )
    user = ["-u", "nobody"] if os.geteuid() == 0 else []
    proxy = programs.command([pgbouncer, *user, server.home / "pgbouncer.ini"])
    until(lambda: "process up" in proxy.stderr)
    assert "pooling proxy such as PgBouncer" in refusal(server.url.replace(f":{server.port}/", f":{port}/"))
    assert not server.lockers()


def test_the_servers_timeouts_end_neither_a_wait_nor_a_turn(server):
    limits = [f"set {name}_timeout = 500" for name in ("statement", "lock", "idle_session")]
    with server.role("hurried", *limits) as url:
        configure(url=url)
        with held("k") as job:
            waiter = submit(work)
            began = "select pid, waitstart from pg_locks where not granted"
            waiting = until(lambda: [row for row in server.sql(began) if row[1]])
            time.sleep(1.2)
            assert server.sql(began) == waiting
            assert not job.cancel_requested
        assert waiter.result(PATIENCE) == "ran"


def test_another_role_shares_the_queue_but_not_the_details(server, programs):
    with server.role("one") as one, server.role("other") as other:
        configure(url=one)
        holder = programs.holder("k")
        configure(url=other)
        waiter = submit(work)
        foreign, own = listed("k", 2)
        assert (foreign.key, foreign.function, foreign.state) == ("k", "another role's", "running")
        assert own == waiter.job
        assert active_jobs() == [foreign, own]
        with pytest.raises(SerialJobsError, match="needs pg_signal_backend"):
            foreign.cancel()
        server.sql("grant pg_read_all_stats, pg_signal_backend to other")
        assert active_jobs("k")[0].pid == holder.pid
        assert foreign.cancel()
        watcher = in_thread(foreign.wait)
        assert not waiter.done()
        holder.tell()
        assert (watcher.result(PATIENCE), waiter.result(PATIENCE)) == (None, "ran")


def test_with_no_connection_left_a_new_key_is_refused_and_the_jobs_go_on(server):
    with server.role("limited", "connection limit 2") as url:
        configure(url=url)
        with serialized("k"):
            futures = [submit(work) for _ in range(20)]
            with pytest.raises(SetupError, match="too many connections"), serialized("other"):
                pytest.fail("it ran")
        assert [future.result(PATIENCE) for future in futures] == ["ran"] * 20


@pytest.mark.parametrize(("database", "is_held_up"), [("postgres", True), ("template1", False)])
def test_a_waiter_holds_up_a_concurrent_index_only_in_its_own_database(server, database, is_held_up):
    import psycopg

    blocked = "select 1 from pg_locks where locktype = 'virtualxid' and not granted"
    with psycopg.connect(server.url_for("jobs", database), autocommit=True) as connection:
        connection.execute("create table indexed (number int)")
        with serialized("k"):
            waiter = submit(work)
            build = in_thread(connection.execute, "create index concurrently on indexed (number)")
            until(lambda: build.done() or server.sql(blocked))
            if is_held_up:
                with suppress(TimeoutError):
                    build.result(0.2)
                assert not build.done()
                waiter.cancel()
            build.result(PATIENCE)
        connection.execute("drop table indexed")
