"""A second guard on running jobs, which holds when the roster is deleted or overwritten.

On Linux each running job read-locks one byte, chosen by its key, of the directory at the top of the
scratch directory's filesystem. No `rm` can remove that one. A job whose turn has come sets its marker,
and starts only if nobody else has the same. Elsewhere the guard covers this process alone.

The kernel searches a file's locks one by one, so a process marks only so many keys. Its further jobs are a
crowd, with one marker that names their roster: nobody with another roster starts anything until they end.
"""

from __future__ import annotations

import os
import struct
import sys

from .._locks import ThreadLock
from .._model import Digest, Key, Ticket
from .directory import Directory
from .system import system

_MOST_MARKED = 64

if sys.platform == "linux":
    from fcntl import F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, fcntl
else:
    F_OFD_GETLK = F_OFD_SETLK = F_RDLCK = F_UNLCK = F_WRLCK = 0

    def fcntl(fd: int, command: int, request: bytes) -> bytes:
        raise NotImplementedError


_request = struct.Struct("hhqqi4x").pack  # struct flock: type, whence, start, length, pid
_FREE = struct.pack("h", F_UNLCK)

# Keys have the bytes below this. Above it, each directory has a span in which its rosters have a byte each.
_CROWDS = 1 << 62
_SPAN = 1 << 32


class Markers:
    """A roster is named by its inode. A new one that gets a crowd's old inode is refused, as if damaged."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.running: dict[Digest, Ticket] = {}
        self.crowds: dict[int, set[Ticket]] = {}  # by their byte
        self.crowding = ThreadLock()
        self.uncrowded: int | None = None  # the roster beside which no other was found to have a crowd
        self.fd = -1
        self.salt = self.span = 0
        if sys.platform == "linux" and system.LINUX:
            top = directory.path
            while not os.path.ismount(top) and os.access(os.path.dirname(top), os.R_OK):
                top = os.path.dirname(top)
            # Relative, because containers mount one volume under different names.
            self.salt = Key(os.path.relpath(directory.path, top)).digest[0]
            self.span = _CROWDS + self.salt % (1 << 29) * _SPAN
            self.fd = system.open_owned(top, os.O_RDONLY | os.O_DIRECTORY)

    def take(self, ticket: Ticket, roster: int) -> bool:
        key = ticket.key.digest
        if self.running.setdefault(key, ticket) is not ticket:
            return False
        if self.fd < 0:
            return True
        offset = (key[0] ^ self.salt) % _CROWDS
        if len(self.running) <= _MOST_MARKED:
            fcntl(self.fd, F_OFD_SETLK, _request(F_RDLCK, 0, offset, 1, 0))
        elif not self._join_crowd(ticket, roster):
            self.release(ticket)
            return False
        if self._is_locked(offset, 1) or (self.uncrowded != roster and self._has_other_crowd(roster)):
            self.release(ticket)
            return False
        return True

    def release(self, ticket: Ticket) -> None:
        key, running = ticket.key.digest, self.running
        if self.crowds:
            self._leave_crowd(ticket)
        # No call comes between a check and its act, so no signal handler can either.
        try:
            if self.fd >= 0:
                request = _request(F_UNLCK, 0, (key[0] ^ self.salt) % _CROWDS, 1, 0)
                if running[key] is ticket:
                    fcntl(self.fd, F_OFD_SETLK, request)
            if running[key] is ticket:
                del running[key]
        except KeyError:
            pass

    def is_taken(self, key: Digest, roster: int) -> bool:
        """Whether a job with this key may be running, whatever the roster says."""
        if key in self.running or self.fd < 0:
            return key in self.running
        return self._is_locked((key[0] ^ self.salt) % _CROWDS, 1) or self._has_other_crowd(roster)

    def has_crowd(self, roster: int) -> bool:
        """Whether this roster has running jobs that have no markers of their own."""
        byte = self.span + roster % _SPAN
        return byte in self.crowds or self._is_locked(byte, 1)

    def _is_locked(self, start: int, length: int) -> bool:
        return not fcntl(self.fd, F_OFD_GETLK, _request(F_WRLCK, 0, start, length, 0)).startswith(_FREE)

    def _has_other_crowd(self, roster: int) -> bool:
        own = roster % _SPAN
        for start, length in ((0, own), (own + 1, _SPAN - own - 1)):
            if length and self._is_locked(self.span + start, length):
                return True
        self.uncrowded = roster
        return False

    def _join_crowd(self, ticket: Ticket, roster: int) -> bool:
        byte = self.span + roster % _SPAN
        with self.crowding:
            self.crowds.setdefault(byte, set()).add(ticket)
            fcntl(self.fd, F_OFD_SETLK, _request(F_RDLCK, 0, byte, 1, 0))
        # If the roster is still in place, the marker is older than any successor, whose users will see it.
        try:
            return os.stat(self.directory.roster).st_ino == roster
        except FileNotFoundError:
            return False

    def _leave_crowd(self, ticket: Ticket) -> None:
        with self.crowding:
            for byte, crowd in self.crowds.copy().items():
                request = _request(F_UNLCK, 0, byte, 1, 0)
                crowd.discard(ticket)
                if not crowd:
                    fcntl(self.fd, F_OFD_SETLK, request)
                if not crowd and byte in self.crowds and self.crowds[byte] is crowd:
                    del self.crowds[byte]

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        system.close(fd)
