"""Our threads: as many as there is work for at once, and none when there is none."""

from __future__ import annotations

import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Starting a thread costs several jobs' worth of time, so an idle one stays for a moment.
LINGER = 0.05


class Duty:
    """Something that one thread does for as long as it is needed.

    The thread claims the duty itself, so an interrupted `call` leaves no claim without a thread.
    """

    def __init__(self, name: str, needed: Callable[[], object], perform: Callable[[], None], daemon: bool):
        self.name, self.needed, self.perform, self.daemon = name, needed, perform, daemon
        self.claim = threading.Lock()

    def call(self) -> None:
        """To be called after `needed` has turned true."""
        if not self.claim.locked():
            threading.Thread(target=self._run, name=f"serialjobs-{self.name}", daemon=self.daemon).start()

    def _run(self) -> None:
        while self.needed() and self.claim.acquire(blocking=False):
            try:
                self.perform()
            finally:
                self.claim.release()


class _Pool:
    """Has no lock, because signal handlers and finalisers hand it work too."""

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.workers: set[object] = set()
        self.idle: set[object] = set()

    def staff(self) -> None:
        """Start one worker if need be. Each starts the next, so a burst of short tasks needs few."""
        if not self.idle and not self.tasks.empty():
            try:
                threading.Thread(target=self.work, name="serialjobs-worker", daemon=False).start()
            except RuntimeError:  # out of threads: the workers that exist will get to it
                if not self.workers:
                    raise

    def work(self) -> None:
        me = object()
        while not self.tasks.empty():
            self.workers.add(me)
            try:
                while self.work_once(me):
                    pass
            finally:
                self.workers.discard(me)

    def work_once(self, me: object) -> bool:
        self.idle.add(me)
        try:
            task = self.tasks.get(timeout=LINGER)
        except queue.Empty:
            return False
        finally:
            self.idle.discard(me)
        self.staff()
        task()
        return True


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """One for all threads, made on first use: after gevent's patches, and anew in a forked child."""
    made: dict[int, T] = {}
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=made.clear)
    return lambda: made.get(pid := os.getpid()) or made.setdefault(pid, make())


_pool = per_process(_Pool)


def dispatch(task: Callable[[], object]) -> None:
    pool = _pool()
    pool.tasks.put(task)
    pool.staff()
