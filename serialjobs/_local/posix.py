"""Linux, macOS and other POSIX systems.

A lifeline is a named pipe that its process keeps open for reading, and that nobody writes to. Whether it
has a reader says whether the process lives, and the kernel wakes those who hold its other end when the
reader goes. A bell is a named pipe too, which carries the ids of the jobs that should look again.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import select
import selectors
import stat
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from io import FileIO

from .._errors import SetupError
from .._locks import ThreadLock

assert sys.platform != "win32"

if sys.platform != "linux":
    import psutil

LINUX = sys.platform == "linux"
CAN_SHRINK = True

# How often a waiter looks without being woken. On Linux that only bounds the harm of a deleted bell.
# On macOS, poll does not report a named pipe's closing, so this is how a death is noticed.
RECHECK = 10.0 if LINUX else 0.2

Access = tuple[int, int, int]  # the mode, owner and group for new files; -1 leaves an id as it is
PRIVATE: Access = (0o600, -1, -1)

_NETWORK = (
    "nfs", "cifs", "smb", "afp", "afs", "webdav", "davfs", "9p", "ceph", "gluster", "lustre", "gpfs",
    "beegfs", "ocfs", "gfs", "virtiofs", "vboxsf", "fuse.", "macfuse", "osxfuse",
)  # fmt: skip
_ESCAPE = re.compile(rb"\\([0-7]{3})")
_ID = struct.Struct("=Q")
_SAFELY = os.O_NONBLOCK | os.O_NOFOLLOW

# The descriptors that a forked child must not keep. A fork waits while one is opened but not yet listed.
_owned: set[int] = set()
_owning = ThreadLock()


def open_owned(path: str, flags: int) -> int:
    with _owning:
        # Opened inside a call to C, so that no interrupt can come between the opening and the listing.
        opened: list[int] = []
        try:
            opened.extend(map(os.open, (path,), (flags,)))
        finally:
            _owned.update(opened)
    return opened[0]


def close(fd: int) -> None:
    with _owning:
        if fd in _owned:
            _owned.remove(fd)
            with suppress(OSError):
                os.close(fd)


def owns(fd: int) -> bool:
    return fd in _owned


def disown(lost: int) -> None:
    """Forget all descriptors if this one of them has been closed behind our back."""
    if lost in _owned:
        _owned.clear()


def close_inherited() -> None:
    _owning._at_fork_reinit()  # type: ignore[attr-defined]
    for fd in list(_owned):
        close(fd)


os.register_at_fork(before=_owning.acquire, after_in_parent=_owning.release, after_in_child=close_inherited)


def default_directory() -> str:
    # systemd's PrivateTmp hides /tmp but not /dev/shm. macOS clears idle files from /tmp but not /var/tmp.
    parent = ("/dev/shm" if os.path.isdir("/dev/shm") else "/tmp") if LINUX else "/var/tmp"
    return os.path.join(os.path.realpath(parent), f"serialjobs-{os.geteuid()}")


def _filesystems() -> dict[str, str]:
    """Types by mount point."""
    if sys.platform == "linux":
        # Not through psutil, which would take a third of the start-up, and cannot be imported at shutdown.
        with FileIO("/proc/self/mounts") as file:
            rows = [line.split() for line in file.readall().splitlines()]
        return {
            os.fsdecode(_ESCAPE.sub(lambda m: bytes([int(m[1], 8)]), row[1])): row[2].decode() for row in rows
        }
    else:
        return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}


def network_filesystem(path: str) -> str | None:
    kinds = _filesystems()
    while path not in kinds and path != "/":
        path = os.path.dirname(path)
    kind = kinds.get(path, "")
    return kind if kind.startswith(_NETWORK) and "overlay" not in kind else None


def prepare_directory(path: str, private: bool) -> Access:
    """Make the directory if need be. Its files will be open to whoever may write to it."""
    if not os.path.lexists(path) or not private:
        os.makedirs(path, 0o700, exist_ok=True)
    status = os.lstat(path)
    if private:
        if not stat.S_ISDIR(status.st_mode):
            fault = "is a symbolic link or a file"
        elif status.st_uid != os.geteuid():
            fault = f"belongs to user {status.st_uid}"
        elif status.st_mode & 0o077:
            fault = "is open to other users"
        else:
            return PRIVATE
        raise SetupError(
            f"{path} should be this user's private directory, but {fault}; remove it, or set SERIALJOBS_DIR"
        )
    group, others = status.st_mode & stat.S_IWGRP, status.st_mode & stat.S_IWOTH
    mode = 0o600 | (0o060 if group else 0) | (0o006 if others else 0)
    return mode, status.st_uid if os.geteuid() == 0 else -1, status.st_gid if group else -1


def _grant(fd: int, access: Access) -> None:
    mode, owner, group = access
    os.fchmod(fd, mode)  # whatever the umask
    if (owner, group) != (-1, -1):
        with suppress(OSError):  # not a member of the group, or an id that this container cannot name
            os.fchown(fd, owner, group)


def open_roster(path: str, access: Access) -> int:
    if not os.path.lexists(path):
        # Made under another name, so that a death cannot leave it closed to the other users.
        draft = f"{os.path.splitext(path)[0]}.{os.urandom(8).hex()}.life"
        fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with suppress(FileExistsError, FileNotFoundError):  # somebody else was first
                _grant(fd, access)
                os.link(draft, path)
        finally:
            os.close(fd)
            with suppress(FileNotFoundError):
                os.unlink(draft)
    fd = open_owned(path, os.O_RDWR | os.O_APPEND | _SAFELY)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        close(fd)
        raise SetupError(f"{path} is not a plain file; remove it")
    return fd


def locker(fd: int) -> tuple[Callable[[], object], Callable[[], object]]:
    """Calls to take the file's lock or raise BlockingIOError, and to release it if it is held.

    This is the call that filelock would make. Importing filelock takes longer than all of serialjobs, and
    from Python 3.12 on it adds a hook that makes the program's simultaneous forks fail.
    """
    return partial(fcntl.flock, fd, fcntl.LOCK_EX | fcntl.LOCK_NB), partial(fcntl.flock, fd, fcntl.LOCK_UN)


def _make_pipe(path: str, flags: int, access: Access) -> int:
    with suppress(FileExistsError):  # from an attempt that was interrupted
        os.mkfifo(path, 0o600)
    fd = open_owned(path, flags | _SAFELY)
    _grant(fd, access)
    return fd


def open_lifeline(path: str, access: Access) -> int:
    return _make_pipe(path, os.O_RDONLY, access)


def _hold_lifeline(path: str) -> int | None:
    try:
        return os.open(path, os.O_WRONLY | _SAFELY)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT):
            return None
        raise


def is_alive(path: str) -> bool:
    fd = _hold_lifeline(path)
    if fd is None:
        return False
    try:
        return stat.S_ISFIFO(os.fstat(fd).st_mode)
    finally:
        os.close(fd)


def ring(path: str, job: int) -> None:
    # Opened for reading too, so that a dead owner is no SIGPIPE in a program that has enabled those.
    fd = os.open(path, os.O_RDWR | _SAFELY)
    try:
        _write(fd, job)
    finally:
        os.close(fd)


def _write(fd: int, job: int) -> None:
    try:
        os.write(fd, _ID.pack(job))
    except BlockingIOError:
        pass  # its reader will find it full, and look at every job


def _sleep(bell: int, lifelines: Iterable[int], seconds: float) -> Collection[int]:
    if LINUX:
        poll = select.poll()
        for fd in (bell, *lifelines):  # a lifeline is never readable, but reports an error when it ends
            poll.register(fd, select.POLLIN)
        return dict(poll.poll(seconds * 1000))
    with selectors.DefaultSelector() as selector:  # some builds for macOS have no poll
        selector.register(bell, selectors.EVENT_READ)
        return [bell] if selector.select(seconds) else []


class Bell:
    def __init__(self, path: str, access: Access) -> None:
        self.fd = _make_pipe(path, os.O_RDWR, access)

    def ring(self, job: int) -> None:
        _write(self.fd, job)

    def wait(self, lifelines: Mapping[str, int], seconds: float) -> tuple[list[int] | None, list[str]]:
        """Sleep until a ring or a death. Returns the ids rung, or None if not all are known, and the dead."""
        held: dict[int, str] = {}
        try:
            for path in lifelines:
                fd = _hold_lifeline(path)
                if fd is None:
                    return [], [path]
                held[fd] = path
            ready = _sleep(self.fd, held, seconds)
        finally:
            for fd in held:
                os.close(fd)
        data = b""
        if self.fd in ready:
            with suppress(BlockingIOError):
                data = os.read(self.fd, 512)
        dead = [held[fd] for fd in ready if fd in held]
        if len(data) == 512 or len(data) % _ID.size:  # it may have overflowed
            with suppress(BlockingIOError):
                os.read(self.fd, 1 << 20)
            return None, dead
        return memoryview(data).cast("Q").tolist(), dead

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        close(fd)


bell_exists = os.path.exists
