"""Inside real web servers, on loopback."""

import http.client
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
from support import history
from support.waiting import PATIENCE, held, in_thread, listed, until

from serialjobs import active_jobs

pytestmark = [pytest.mark.posix, pytest.mark.both_backends]


@pytest.fixture
def serve(programs, tmp_path, monkeypatch):
    """Starts a server on a socket that is open already. Gives a way to make a request."""
    monkeypatch.setenv("HISTORY", str(tmp_path / "history"))
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parent}:{Path(__file__).parents[1]}")
    monkeypatch.setenv("HOME", str(tmp_path))  # where gunicorn makes its control socket
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    servers = []

    def get(path):
        connection = http.client.HTTPConnection(*address, timeout=PATIENCE)
        try:
            connection.request("GET", path)
            return connection.getresponse().read().decode()
        finally:
            connection.close()

    def serve(*words):
        fd = listener.fileno()
        command = [sys.executable, "-m", *(word.format(fd=fd) for word in words)]
        servers.append(programs.command(command, pass_fds=[fd], start_new_session=True))
        return get

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        yield serve
        for server in servers:  # its workers would outlive it
            os.killpg(server.pid, signal.SIGKILL)


def requests_in_order(get, paths, count):
    """With the key held, so that each request is seen waiting before the next is made."""
    with held("k"):
        answers = []
        for place, path in enumerate(paths, 1):
            answers.append(in_thread(get, f"{path}?place={place}"))
            until(lambda place=place: count() == place + 1)
    return [answer.result(PATIENCE) for answer in answers]


def gunicorn(*options):
    pytest.importorskip("gunicorn")
    return "gunicorn", "--preload", "--bind", "fd://{fd}", *options, "wsgi_app:app"


def test_gunicorns_preloaded_workers_take_turns(serve, tmp_path):
    get = serve(*gunicorn("--workers", "3"))
    get("/count")
    assert len(set(requests_in_order(get, ["/"] * 3, lambda: len(active_jobs("k"))))) == 3
    for answer in [in_thread(get, "/?place=9") for _ in range(30)]:
        assert answer.result(PATIENCE).isdigit()
    assert history.check(tmp_path / "history", ordered=False) == {"k": [0, 1, 2, 3] + [9] * 30}


@pytest.mark.parametrize("kind", ["gthread", "gevent"])
def test_one_gunicorn_workers_threads_or_greenlets_take_turns(serve, tmp_path, kind):
    if kind == "gevent":
        pytest.importorskip("gevent")
    get = serve(*gunicorn("--worker-class", kind, *(["--threads", "5"] if kind == "gthread" else [])))
    get("/count")
    assert len(set(requests_in_order(get, ["/"] * 4, lambda: int(get("/count"))))) == 1
    assert history.check(tmp_path / "history") == {"k": [0, 1, 2, 3, 4]}


def test_a_killed_gunicorn_worker_frees_the_turn_although_its_master_lives(serve):
    get = serve(*gunicorn("--workers", "2"))
    hanging = in_thread(get, "/hang?place=1")
    [stuck] = until(lambda: [job for job in active_jobs("k") if job.message == "hanging"])
    behind = in_thread(get, "/?place=2")
    listed("k", 2)
    psutil.Process(stuck.pid).kill()
    assert int(behind.result(PATIENCE)) != stuck.pid
    assert isinstance(hanging.exception(PATIENCE), ConnectionError)


def test_fastapis_sync_and_async_endpoints_share_a_key_and_never_block_the_loop(serve, tmp_path):
    pytest.importorskip("fastapi")
    pytest.importorskip("uvicorn")
    get = serve("uvicorn", "--fd", "{fd}", "--log-level", "warning", "fastapi_app:app")
    assert requests_in_order(get, ["/sync", "/async"] * 3, lambda: int(get("/count"))) == list("123456")
    assert history.check(tmp_path / "history") == {"k": [1, 2, 3, 4, 5, 6]}
    with held("k"):
        # More than the 40 threads that FastAPI has for its sync endpoints.
        answers = [in_thread(get, f"{path}?place=9") for path in ["/async"] * 5 + ["/sync"] * 45]
        until(lambda: int(get("/count")) > 40)
    assert {answer.result(PATIENCE) for answer in answers} == {"9"}
    assert len(history.check(tmp_path / "history", ordered=False)["k"]) == 56
