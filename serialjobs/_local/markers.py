"""A second guard on running jobs, which holds when the roster is deleted or overwritten.

On Linux each running job read-locks one byte, chosen by its key, of the directory at the top of the
scratch directory's filesystem. No `rm` can remove that one. A job whose turn has come sets its marker,
and starts only if nobody else has the same. Elsewhere the guard covers this process alone.
"""

from __future__ import annotations

import os
import struct
import sys

from .._model import Digest, Key, Ticket
from .system import system

if sys.platform == "linux":
    from fcntl import F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, fcntl

    _request = struct.Struct("hhqqi4x").pack  # struct flock: type, whence, start, length, pid
    _FREE = struct.pack("h", F_UNLCK)

_OFFSETS = (1 << 62) - 1


class Markers:
    def __init__(self, path: str) -> None:
        self.running: dict[Digest, Ticket] = {}
        self.fd = -1
        if sys.platform == "linux" and system.LINUX:
            top = path
            while not os.path.ismount(top) and os.access(os.path.dirname(top), os.R_OK):
                top = os.path.dirname(top)
            # Relative, because containers mount one volume under different names.
            self.salt = Key(os.path.relpath(path, top)).digest[0]
            self.fd = system.open_owned(top, os.O_RDONLY | os.O_DIRECTORY)

    def take(self, ticket: Ticket) -> bool:
        key = ticket.key.digest
        if self.running.setdefault(key, ticket) is not ticket:
            return False
        if sys.platform == "linux" and self.fd >= 0:
            offset = (key[0] ^ self.salt) & _OFFSETS
            fcntl(self.fd, F_OFD_SETLK, _request(F_RDLCK, 0, offset, 1, 0))
            if not fcntl(self.fd, F_OFD_GETLK, _request(F_WRLCK, 0, offset, 1, 0)).startswith(_FREE):
                self.release(ticket)
                return False
        return True

    def release(self, ticket: Ticket) -> None:
        key, running = ticket.key.digest, self.running
        # No call comes between a check and its act, so no signal handler can either.
        try:
            if sys.platform == "linux" and self.fd >= 0:
                request = _request(F_UNLCK, 0, (key[0] ^ self.salt) & _OFFSETS, 1, 0)
                if running[key] is ticket:
                    fcntl(self.fd, F_OFD_SETLK, request)
            if running[key] is ticket:
                del running[key]
        except KeyError:
            pass

    def is_taken(self, key: Digest) -> bool:
        if sys.platform == "linux" and self.fd >= 0 and key not in self.running:
            request = _request(F_WRLCK, 0, (key[0] ^ self.salt) & _OFFSETS, 1, 0)
            return not fcntl(self.fd, F_OFD_GETLK, request).startswith(_FREE)
        return key in self.running

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        system.close(fd)
