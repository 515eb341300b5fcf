"""Forked processes that call functions on request. They start in a millisecond or two."""

import gc
import logging
import multiprocessing
import os
import time
import traceback
from contextlib import suppress

# Shorter than any timer on which serialjobs looks again by itself, once its recheck is out of the way.
PROMPTLY = 14

_connections = set()
_master = None


def say(message):
    """In a puppet: send something for `Puppet.read`."""
    _master.send((message, None))


def hear():
    """In a puppet: wait for `Puppet.tell`."""
    return _master.recv()


def _serve(connection):
    global _master
    _master = connection
    gc.freeze()  # the parent's garbage is not ours to finalise
    for inherited in _connections:
        inherited.close()
    logging.disable()
    with suppress(EOFError, ConnectionError):
        while True:
            function, args = hear()
            try:
                outcome = function(*args), None
            except BaseException:
                outcome = None, traceback.format_exc()
            connection.send(outcome)


def promptly(condition, what):
    deadline = time.monotonic() + PROMPTLY
    pause = 0.00005
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
        pause = min(pause * 1.2, 0.01)
    return value


def is_asleep(pid):
    """On Linux: whether no thread of the process has anything to do."""
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/stat", "rb", buffering=0) as file:
                if file.read().rpartition(b") ")[2][:1] not in b"SZ":
                    return False
    except (FileNotFoundError, ProcessLookupError):
        return not os.path.exists(f"/proc/{pid}")
    return True


class Puppet:
    def __init__(self, name="a puppet"):
        self.name = name
        self.connection, theirs = multiprocessing.Pipe()
        _connections.add(self.connection)
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        self.pid = self.process.pid
        theirs.close()

    def tell(self, message=None):
        self.connection.send(message)

    def start(self, function, *args):
        """Have it call the function. `read` gives what that says, and then its result."""
        self.tell((function, args))
        return self

    def has_spoken(self):
        return self.connection.poll()

    def read(self):
        assert self.connection.poll(PROMPTLY), f"{self.name} is stuck"
        message, failure = self.connection.recv()
        assert not failure, f"{self.name} failed:\n{failure}"
        return message

    def call(self, function, *args):
        return self.start(function, *args).read()

    def settle(self):
        promptly(lambda: is_asleep(self.pid), f"{self.name} to sleep")

    def dismiss(self):
        """Let it exit normally."""
        _connections.discard(self.connection)
        self.connection.close()

    def wait(self):
        promptly(lambda: self.process.exitcode is not None, f"{self.name} to exit")
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.dismiss()
        self.process.join()
