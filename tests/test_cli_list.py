"""`serialjobs list`."""

import json
import os
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from support.waiting import PATIENCE, held, listed, until

from serialjobs import active_jobs, serialized, submit

ESCAPE = re.compile(r"\x1b\[[\d?]*[A-Za-z]")


@serialized("{key}")
def a_function_whose_name_is_far_too_long_to_fit_in_a_row_of_the_listing(key):
    pass


queued = a_function_whose_name_is_far_too_long_to_fit_in_a_row_of_the_listing


@contextmanager
def in_terminal(*words, columns=80, rows=24):
    """Gives the command's process, and a way to read its terminal up to a text."""
    import termios

    screen, line = os.openpty()
    termios.tcsetwinsize(line, (rows, columns))
    environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
    process = subprocess.Popen(
        [sys.executable, "-m", "serialjobs", *words],
        stdout=line,
        env={**environment, "TERM": "xterm", "PYTHONUTF8": "1"},
    )
    unread = b""

    def read_to(end):
        nonlocal unread
        while end.encode() not in unread:
            assert select.select([screen], [], [], PATIENCE)[0], unread
            unread += os.read(screen, 4096)
        text, _, unread = unread.partition(end.encode())
        return text.decode() + end

    try:
        yield process, read_to
    finally:
        process.kill()
        process.wait()
        os.close(screen)
        os.close(line)


def test_an_empty_listing_names_the_user_and_the_directory(programs, scratch):
    user = psutil.Process().username()
    assert programs.cli("list").finish() == [f"no jobs as user {user} in {os.path.realpath(scratch)}"]


@pytest.mark.both_backends
def test_each_key_has_its_running_job_and_then_its_waiters_in_order(programs):
    holder = programs.script("""
        @serialized("b")
        def allocate():
            current_job().report("order 12 of 30", 0.4)
            say("running")
            hear()
        allocate()
    """).expect("running")
    for count in (2, 3):
        programs.job("b")
        jobs = listed("b", count)
    with held("a") as other:
        lines = programs.cli("list").finish()
        only_a = programs.cli("list", "a").finish()
    assert lines[0].startswith("4 jobs as user ")
    assert lines[2].split() == ["ID", "STATE", "WAITED", "RAN", "PID", "FUNCTION"]
    firsts = [line.split()[0] for line in lines[3:] if not line.startswith("    ")]
    assert firsts == ["a", str(other.id), "b", *(str(job.id) for job in jobs)]
    row, progress, process, waiter = lines[lines.index("b") + 1 :][:4]
    time = r"[\d.]+ s +"
    assert re.fullmatch(rf"  \d+ +running +{time}{time}{holder.pid} +script0\.allocate", row)
    assert progress == "    [########............] 40% order 12 of 30"
    user = re.escape(psutil.Process().username())
    assert re.fullmatch(rf"    (on \S+, )?{user}, \w+, CPU [\d.]+ s, \d+ MB: .*script0\.py", process)
    assert re.match(rf"  \d+ +waiting +{time}- +{jobs[1].pid} ", waiter)
    assert only_a[0].startswith("1 job on 'a' ")
    assert "b" not in only_a


@pytest.mark.both_backends
def test_json_is_an_array_with_the_fields_of_job(programs):
    fields = "id key function state pid host thread queued_at started_at progress message".split()
    programs.holder("склад")
    programs.job("склад")
    jobs = listed("склад", 2)
    [line] = programs.cli("list", "склад", "--json").finish()
    assert json.loads(line) == [{name: getattr(job, name) for name in fields} for job in jobs]


@pytest.mark.both_backends
def test_control_characters_are_printed_as_text(programs):
    with serialized("a\x1b[2J\nb\0") as job:
        job.report("c\r\x9b\u202ed")
        lines = programs.cli("list").finish()
    assert r"a\x1b[2J\nb\x00" in lines
    assert r"    c\r\x9b\u202ed" in lines
    assert all(line.isprintable() for line in lines)


def test_a_key_that_the_output_cannot_encode_is_escaped(programs):
    with held("я"):
        assert r"\u044f" in programs.cli("list", env={**os.environ, "PYTHONIOENCODING": "ascii"}).finish()


def test_a_reader_that_leaves_early_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "serialjobs", "list"], stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (141, b"")


def test_watch_in_a_pipe_prints_one_listing_after_another(programs):
    watching = programs.cli("list", "--watch", "--json").expect("[]")
    with held("k") as job:
        assert until(lambda: json.loads(watching.read()))[0]["id"] == job.id


@pytest.mark.posix
def test_a_terminal_is_fitted_and_a_stopped_holder_stands_out(programs):
    key = "倉庫" * 30
    holder = programs.holder(key)
    holder.signal(signal.SIGSTOP)
    until(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)
    future = submit(queued, key)
    with held("倍"), in_terminal("list") as (_, read_to):
        text = read_to("listing\r\n")
    plain = "\n".join(programs.cli("list").finish())
    holder.kill()
    future.result(PATIENCE)
    assert "\x1b[7mSTOPPED\x1b[0m" in text
    lines = ESCAPE.sub("", text).splitlines()
    assert "倉庫" * 19 + "..." in lines
    assert max(map(len, lines)) == len(lines[-1]) == 80
    assert f"MB: {os.path.basename(sys.executable)} script0.py" in text
    assert "STOPPED" in plain and "\x1b" not in plain
    assert queued.__name__ in plain


@pytest.mark.posix
def test_watch_folds_a_long_queue_redraws_and_puts_the_screen_back():
    with in_terminal("list", "--watch", rows=16) as (process, read_to):
        assert read_to("\x1b[J").startswith("\x1b[?1049h\x1b[Hno jobs")
        with held("a"), held("b") as last:
            for _ in range(50):
                submit(queued, "a")
            frame = until(lambda: "52 jobs" in (frame := read_to("\x1b[J")) and frame)
        lines = ESCAPE.sub("", frame).splitlines()
        assert len(lines) == 16
        assert f"  and {50 - frame.count('  waiting  ')} more waiting" in lines
        assert str(last.id) in lines[-2]
        process.terminate()
        read_to("\x1b[?1049l")
        assert process.wait(PATIENCE) == 0
    until(lambda: not active_jobs())
