"""A record of what jobs did, and the one checker that judges it.

Each event is one append to a file, so the file's order is the true order and no clock is involved.
"""

import os
from contextlib import contextmanager


class Violation(AssertionError):
    pass


def note(path, *words):
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        os.write(fd, (" ".join(map(str, words)) + "\n").encode())
    finally:
        os.close(fd)


@contextmanager
def recorded(path, key, place):
    """Put this around a job's body. `place` is a number that rises with the order of arrival."""
    note(path, "start", key, place, os.getpid())
    try:
        yield
    finally:
        note(path, "end", key, place, os.getpid())


def check(path, ordered=True):
    """Raise Violation for an overlap or an overtaking. Returns the places by key, in the order they ran.

    Besides `start` and `end`, `doomed PID` says that the process is about to be killed or interrupted. The
    job that it is running may then lack its end; but if that end does come, after another job's start,
    the two overlapped.
    """
    running, ran, doomed = {}, {}, set()
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            event, *words = line.split()
            if event == "doomed":
                doomed.add(words[0])
                continue
            key, place, pid = words
            other = running.get(key)
            if event == "start":
                if other and other[1] not in doomed:
                    raise Violation(f"line {number}: overlap on {key}: {place} started while {other[0]} ran")
                if ordered and ran.get(key) and int(place) <= ran[key][-1]:
                    raise Violation(f"line {number}: overtaking on {key}: {ran[key][-1]} ran before {place}")
                running[key] = (place, pid)
                ran.setdefault(key, []).append(int(place))
            elif running.pop(key, None) != (place, pid):
                raise Violation(f"line {number}: overlap on {key}: {place} ended after another had started")
    return ran
