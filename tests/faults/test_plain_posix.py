"""The path that macOS takes, on whatever POSIX system this is: no markers, and no wake-up on a death."""

import pytest
from support import history, internals
from support.waiting import listed

pytestmark = pytest.mark.posix

PLAIN = "from support.callers import *; from support import history, internals; internals.use_plain_posix()"
HOLD = f"{PLAIN}\nCALLERS[sys.argv[1]](lambda: (say('running'), hear()))"
KINDS = ("call", "async", "submit")


def test_threads_tasks_and_submissions_of_several_processes_run_alone_and_in_order(programs, tmp_path):
    path = str(tmp_path / "history")
    source = f"""
        {PLAIN}
        def body():
            with history.recorded({path!r}, "k", current_job().id):
                time.sleep(0)
        def repeat(call):
            for _ in range(40):
                call(body)
        for call in CALLERS.values():
            threading.Thread(target=repeat, args=[call]).start()
        while any(thread.name.endswith("(repeat)") for thread in threading.enumerate()):
            time.sleep(0.01)
    """
    holder = programs.script(HOLD, "call").expect("running")
    workers = [programs.script(source) for _ in range(3)]
    listed("k", 1 + 3 * 4)
    holder.tell()
    for worker in workers:
        assert (worker.finish(), worker.stderr) == ([], "")
    assert len(history.check(path)["k"]) == 3 * 4 * 40


@pytest.mark.parametrize("caller", KINDS)
def test_a_waiters_death_lets_nobody_in_and_the_holders_death_does(programs, caller):
    holder = programs.script(HOLD, "call").expect("running")
    doomed = programs.script(HOLD, "call")
    listed("k", 2)
    last = programs.script(HOLD, caller)
    listed("k", 3)
    doomed.kill()
    assert programs.script(f"{PLAIN}; attempt({caller!r}, timeout=0.1)").read().startswith("WaitTimeout")
    assert [(job.pid, job.state) for job in listed("k", 2)] == [
        (holder.pid, "running"),
        (last.pid, "waiting"),
    ]
    holder.kill()
    last.expect("running")


def test_a_damaged_roster_is_refused_while_it_is_in_use_and_repaired_afterwards(programs, scratch):
    holder = programs.script(HOLD, "call").expect("running")
    with open(internals.roster_file(scratch), "r+b") as roster:
        roster.write(b"\xff" * 8192)
    newcomer = programs.script(f"{PLAIN}; attempt(); hear(); attempt()")
    assert newcomer.read().startswith("SetupError")
    holder.kill()
    newcomer.tell()
    assert newcomer.finish() == ["ran"]
