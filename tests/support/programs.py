"""Other interpreters, steered line by line."""

import contextlib
import queue
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

from .waiting import PATIENCE

PRELUDE = f"""\
import os, signal, sys, threading, time
sys.path.append({str(Path(__file__).parents[1])!r})
from serialjobs import *
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def hear():
    return sys.stdin.readline().strip()
"""


class Program:
    """A running command. In a script, `say(...)` writes a line for `read`, and `hear()` waits for `tell`."""

    def __init__(self, command, **options):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8", errors="replace", **options
        )
        self.pid = self.process.pid
        self._lines = queue.SimpleQueue()
        self._errors = []
        self._readers = [
            threading.Thread(target=self._pump, args=pair, daemon=True)
            for pair in ((self.process.stdout, self._lines.put), (self.process.stderr, self._errors.append))
        ]
        for reader in self._readers:
            reader.start()

    @staticmethod
    def _pump(stream, sink):
        with stream:
            for line in stream:
                sink(line)
        sink("")

    @property
    def stderr(self):
        return "".join(self._errors)

    def read(self):
        try:
            line = self._lines.get(timeout=PATIENCE)
        except queue.Empty:
            raise AssertionError(f"the program said nothing; its stderr:\n{self.stderr}") from None
        if not line:
            self._lines.put(line)
            self._readers[1].join(5)
            raise AssertionError(f"the program ended with {self.process.wait(5)}; its stderr:\n{self.stderr}")
        return line.rstrip("\n")

    def expect(self, *lines):
        for line in lines:
            said = self.read()
            assert said == line, f"expected {line!r}, got {said!r}; stderr:\n{self.stderr}"
        return self

    def tell(self, line=""):
        self.process.stdin.write(line + "\n")
        self.process.stdin.flush()

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        """SIGKILL, or TerminateProcess."""
        self.process.kill()
        self.process.wait(PATIENCE)

    def finish(self, status=0):
        """Wait for the end, check the exit status, and return the lines that were not read yet."""
        try:
            self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the program does not end; its stderr:\n{self.stderr}") from None
        for reader in self._readers:
            reader.join(PATIENCE)
        assert self.process.returncode == status, f"exit {self.process.returncode}; stderr:\n{self.stderr}"
        return [line.rstrip("\n") for line in iter(self._lines.get_nowait, "")]

    def close(self):
        self.kill()
        with contextlib.suppress(OSError):
            self.process.stdin.close()


class Programs:
    """Starts programs, and ends those that are left when the test is over."""

    def __init__(self, directory):
        self.directory = directory
        self.started = []

    def command(self, command, **options):
        self.started.append(Program([str(word) for word in command], **options))
        return self.started[-1]

    def script(self, source, *args, prefix=(), **options):
        """Run Python source from a file, with serialjobs' public names, `say` and `hear` in scope."""
        path = self.directory / f"script{len(self.started)}.py"
        path.write_text(PRELUDE + textwrap.dedent(source), encoding="utf-8")
        return self.command([*prefix, sys.executable, path, *args], **options)

    def cli(self, *args, **options):
        return self.command([sys.executable, "-m", "serialjobs", *args], **options)

    def job(self, key, **options):
        """A process with one job, which says `running`, goes on when told, and then says `done`."""
        source = f"""
            try:
                with serialized({key!r}):
                    say("running")
                    hear()
                say("done")
            except (SerialJobsError, KeyboardInterrupt) as error:
                say(type(error).__name__)
                hear()
        """
        return self.script(source, **options)

    def holder(self, key, **options):
        return self.job(key, **options).expect("running")

    def close(self):
        for program in self.started:
            program.close()
