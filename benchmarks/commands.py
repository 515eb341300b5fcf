"""What takes a new interpreter: the import, and each command."""

import os
import subprocess
import sys

from serialjobs import serialized, submit

from .timing import interleaved, nothing, now

_FIRST_CALLS = {
    "serialjobs": "from serialjobs import serialized; serialized('first')(lambda: None)()",
    "filelock": "from filelock import FileLock\nwith FileLock(os.environ['SERIALJOBS_DIR'] + '.lock'): pass",
}


def _python(*words):
    # An installed package has its bytecode, and a checkout may not. A cache of our own puts them level.
    cache = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": os.environ["SERIALJOBS_DIR"] + ".bytecode"}
    return subprocess.check_output([sys.executable, *words], env=os.environ | cache)


def _durations(commands, rounds):
    def measure(name):
        began = now()
        _python(*commands[name])
        return now() - began

    interleaved(measure, commands, 1)  # compiles the modules, and brings them into the page cache
    return interleaved(measure, commands, rounds)


def first_calls(effort):
    """Timed inside the new interpreter, to leave its own start out."""

    def measure(name):
        start, stop = "import os, time; began = time.monotonic()", "print(time.monotonic() - began)"
        return float(_python("-c", f"{start}\n{_FIRST_CALLS[name]}\n{stop}"))

    interleaved(measure, _FIRST_CALLS, 1)
    return interleaved(measure, _FIRST_CALLS, effort.rounds)


def start_ups(effort):
    with serialized("held") as job:
        commands = {
            name: ["-m", "serialjobs", *name.replace("ID", str(job.id)).split()]
            for name in ("--version", "list", "run free -- true", "wait free", "cancel ID")
        }
        return _durations({**commands, "python": ["-c", "pass"]}, effort.rounds)


def listings(counts, effort):
    """`list` and `list --json`, each of a queue of so many jobs."""
    commands = {}
    with serialized(*map(str, counts)):
        for count in counts:
            job = serialized(str(count))(nothing)
            for _ in range(count - 1):
                submit(job)
            for command in ("list", "list --json"):
                commands[command, count] = ["-m", "serialjobs", *command.split(), str(count)]
        return _durations(commands, effort.long_rounds)
