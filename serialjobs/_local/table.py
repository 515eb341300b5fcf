"""The roster's file: opening it, locking it, growing it and mending it."""

from __future__ import annotations

import errno
import mmap
import os
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO  # unlike `open`, still there for a finaliser at shutdown
from typing import Any, TypeVar

from .._errors import SetupError
from .._locks import ThreadLock
from .._model import MAX_JOBS
from .directory import Directory
from .roster import CELL_BYTES, Damaged, Roster
from .system import system

A = TypeVar("A")
T = TypeVar("T")

# Seconds to try for the lock before coming back later, or doing without.
BRIEFLY, PATIENTLY = 0.002, 0.25

_SMALL = 128 * CELL_BYTES
_LARGE = 4096 * CELL_BYTES  # an empty roster past this size gives its memory back
_LARGEST = (MAX_JOBS + 1) * CELL_BYTES


class Busy(Exception):
    """The table lock was not to be had in time."""


class _Revoked(Exception):
    """This opening of the file has been closed under its user."""


def _revoked() -> None:
    raise _Revoked


class Opening:
    """One opening of the file, with the two locks that guard it: one for threads, one for processes."""

    def __init__(self, directory: Directory) -> None:
        self.path = directory.roster
        self.mutex: Any = ThreadLock()  # the real one even under gevent: nothing yields while it is held
        self.fd = system.open_roster(self.path, directory.access)
        self.inode = os.fstat(self.fd).st_ino
        self.lock, self.unlock = system.locker(self.fd)
        self.roster: Roster | None = None

    def release(self) -> None:
        if self.mutex._is_owned():
            try:
                self.unlock()
            except OSError as error:  # a filesystem without locks, which `run` reports
                if error.errno is None:
                    raise
            self.mutex.release()

    def is_wiped(self) -> bool:
        try:
            status = os.fstat(self.fd)
            if status.st_ino == self.inode:
                return not status.st_nlink
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
        # The program has closed every descriptor, as daemons do, and this number is not ours any more.
        system.disown(self.fd)
        self.lock, self.unlock = _revoked, int
        return True

    def map(self) -> Roster:
        # Through a descriptor of its own: mmap keeps a duplicate, which would keep a lock alive in a fork.
        with FileIO(self.path, "r+") as file:
            if os.fstat(file.fileno()).st_ino != self.inode:
                raise FileNotFoundError(errno.ENOENT, "replaced", self.path)
            roster = self.roster = Roster(mmap.mmap(file.fileno(), 0), self.inode)
        if self.lock is _revoked:
            raise _Revoked
        return roster

    def resize(self, size: int) -> Roster:
        # Real zeros, not a hole: a page that a full tmpfs cannot supply later would be a SIGBUS.
        while (missing := size - os.lseek(self.fd, 0, os.SEEK_END)) > 0:
            os.write(self.fd, bytes(min(missing, 1 << 20)))
        if missing < 0:
            with suppress(PermissionError):  # Windows will not shorten a mapped file
                os.ftruncate(self.fd, size)
        return self.map()

    def close(self) -> None:
        """Whoever is still using it fails at the next touch, and starts again."""
        unlock, fd = self.unlock, self.fd
        self.lock, self.unlock, self.fd = _revoked, int, -1
        try:
            if self.roster:
                self.roster.revoke()
            with suppress(OSError):
                unlock()
        finally:
            system.close(fd)


class Table:
    """Runs actions on the roster under its lock. An action may be cut short, and then run again."""

    def __init__(self, directory: Directory, may_reset: Callable[[Roster], bool], mended: Callable[[], None]):
        self.directory = directory
        self.may_reset = may_reset
        self.mended = mended
        self.pid = os.getpid()
        self.replacing = ThreadLock()
        self.opening: Opening | None = None

    def run(self, action: Callable[[Roster, A], T], argument: A, patience: float) -> T:
        """Raises Busy after about `patience` seconds, which only a paused process should cause."""
        waited = 0.0
        damaged = 0
        while True:
            opening = self.opening
            if opening is None or opening.mutex._is_owned():
                # A signal handler or a finaliser has called in while its own thread has the lock. It
                # cannot wait for that action to end, so it ends it, as a crash would.
                opening = self.reopen(opening)
            try:
                try:
                    if opening.mutex.acquire(True, 0.005):
                        opening.lock()
                        roster = opening.roster
                        # Checking the size first keeps a truncated file from being a SIGBUS.
                        size = os.lseek(opening.fd, 0, os.SEEK_END)
                        if not roster or size != roster.size or not roster.sign_in(self.pid) or damaged:
                            roster = self._mend(opening, size, damaged > 0)
                        return action(roster, argument)
                    waited += 0.005
                    if sys.is_finalizing():  # its holder is a daemon thread, frozen for good
                        self.reopen(opening)
                finally:
                    try:
                        opening.release()
                    except BaseException:
                        opening.release()
                        raise
            except BlockingIOError:
                pass
            except (Damaged, _Revoked, IndexError, ValueError, TypeError, struct.error, OSError) as error:
                if opening.lock is _revoked or (isinstance(error, FileNotFoundError) and opening.is_wiped()):
                    self.reopen(opening)
                elif isinstance(error, OSError):
                    raise self.directory.explain(error) from None
                elif (damaged := damaged + 1) > 3:
                    raise SetupError(f"{opening.path} is damaged faster than it can be mended") from error
                continue
            if waited >= patience:
                raise Busy
            pause = min(0.00002 + waited / 4, 0.02)
            time.sleep(pause)
            waited += pause + 0.00005

    def reopen(self, old: Opening | None) -> Opening:
        with self.replacing:
            opening = self.opening
            if opening is None or opening is old:
                try:
                    self.directory.prepare()
                    opening = Opening(self.directory)
                except OSError as error:
                    raise self.directory.explain(error) from None
                try:
                    self.opening = opening
                finally:
                    if old:
                        _retire(old)
            return opening

    def grow(self, roster: Roster) -> Roster | None:
        """Within an action. None at the limit."""
        if roster.size >= _LARGEST:
            return None
        return self._resize(roster, min(_LARGEST, (roster.capacity + 1) * 3 // 2 * CELL_BYTES))

    def shrink(self, roster: Roster) -> None:
        """Within an action, as its last step."""
        if roster.size > _LARGE and roster.is_empty() and system.CAN_SHRINK and not roster.entries():
            self._resize(roster, _SMALL)

    def _resize(self, roster: Roster, size: int) -> Roster:
        opening = self.opening
        if opening is None or opening.roster is not roster:
            raise _Revoked
        roster = opening.resize(size)
        roster.rebuild()
        return roster

    def _mend(self, opening: Opening, size: int, damaged: bool) -> Roster:
        roster = opening.roster
        if not _SMALL <= size <= _LARGEST:
            roster = opening.resize(_SMALL)
        elif not roster or size != roster.size:
            roster = opening.map()
        if not roster.is_ours():
            if not self.may_reset(roster):
                version = roster.other_version()
                fault = f"has layout {version}, from another release" if version else "is damaged"
                raise SetupError(f"{opening.path} {fault}, and is in use; end the processes that use it")
            roster.stamp()
            damaged = True
        if damaged or not roster.sign_in(self.pid):
            roster.rebuild()
            roster.sign_in(self.pid)
        if damaged:
            self.mended()
        return roster

    def glance(self) -> Roster | None:
        """The roster without its lock, for a caller whose own entry keeps it from shrinking."""
        opening = self.opening
        if opening is None or (roster := opening.roster) is None:
            return None
        try:
            status = os.fstat(opening.fd)
        except OSError as error:
            if error.errno is None:
                raise
            return None
        return roster if status.st_nlink and status.st_size == roster.size else None

    def peek(self, action: Callable[[Roster], T], default: T) -> T:
        """Read a copy taken without the lock, for when a paused process has it."""
        try:
            with FileIO(self.directory.roster) as file:
                file.seek(8)  # past the byte that Windows locks
                data = bytearray(8) + file.readall()
        except OSError as error:
            if error.errno is None:
                raise
            return default
        return action(Roster(data)) if len(data) >= _SMALL else default

    def close(self, inherited: bool) -> None:
        opening, self.opening = self.opening, None
        if opening and inherited:
            opening.unlock = int  # the lock is shared with the parent
            opening.close()
        elif opening:
            _retire(opening)


def _retire(opening: Opening) -> None:
    """Close it between two actions of other threads, or in the middle of one of this thread's."""
    try:
        opening.mutex.acquire(timeout=0 if sys.is_finalizing() else -1)
        opening.close()
    finally:
        with suppress(RuntimeError):
            opening.mutex.release()
