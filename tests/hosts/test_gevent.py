"""Greenlets under gevent's monkey patches, which may come before or after the import of serialjobs."""

import sys
import textwrap

import pytest
from support import history
from support.programs import PRELUDE
from support.waiting import listed

pytestmark = pytest.mark.both_backends

PATCH = "from gevent import monkey; monkey.patch_all()\n"

# A plain read of stdin would stop every greenlet.
HEAR = "import gevent\nhear = lambda: gevent.get_hub().threadpool.apply(sys.stdin.readline)\n"


@pytest.fixture(params=[PATCH + PRELUDE, PRELUDE + PATCH], ids=["patched first", "imported first"])
def patched(request, programs, tmp_path):
    pytest.importorskip("gevent")

    def start(source, *args):
        (tmp_path / "app.py").write_text(request.param + HEAR + textwrap.dedent(source))
        return programs.command([sys.executable, tmp_path / "app.py", *args])

    return start


@pytest.mark.parametrize("ending", ["tell", "kill"])
def test_greenlets_wait_in_order_behind_another_process_while_the_hub_runs(
    patched, programs, tmp_path, ending
):
    holder = programs.holder("k")
    source = """
        from support import history
        @serialized("k")
        def work(place):
            with history.recorded(sys.argv[1], "k", place):
                gevent.sleep(0.001)
        greenlets = []
        for place in range(10):
            greenlets.append(gevent.spawn(work, place))
            while len(active_jobs("k")) < place + 2:
                gevent.sleep(0.001)
        future = submit(work, 10)
        say("all wait")
        gevent.joinall(greenlets, raise_error=True)
        future.result()
    """
    app = patched(source, tmp_path / "history").expect("all wait")
    getattr(holder, ending)()
    app.finish()
    assert history.check(tmp_path / "history") == {"k": list(range(11))}
    assert "Traceback" not in app.stderr


def test_a_timeout_or_a_kill_gives_a_greenlets_place_up(patched, programs):
    programs.holder("k")
    app = patched("""
        call = serialized("k")(print)
        with gevent.Timeout(0.05, False):
            call("overlapped")
        waiter = gevent.spawn(call, "overlapped")
        say("timed out")
        hear()
        waiter.kill()
        say("killed")
        hear()
    """).expect("timed out")
    listed("k", 2)
    app.tell()
    app.expect("killed")
    listed("k", 1)
    app.tell()
    assert app.finish() == []
    assert app.stderr == ""


def test_a_greenlet_that_a_job_spawns_is_another_job(patched):
    app = patched("""
        @serialized("k", timeout=0)
        def inner():
            return "ran"
        def spawned():
            try:
                return inner()
            except WaitTimeout:
                return "kept out"
        with serialized("k"):
            say(inner(), gevent.spawn(spawned).get())
    """)
    assert app.finish() == ["ran kept out"]
