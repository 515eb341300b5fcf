"""Windows.

A lifeline is a file that its process keeps open for writing: whether an open that forbids writers
succeeds says whether the process lives, and waiters sleep on the process's handle. A bell is a named
event, which carries no ids. Files that are open cannot be deleted, so there is no wipe to survive.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import ctypes
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from ctypes import wintypes
from typing import TypeAlias

from filelock import lock_descriptor, unlock_descriptor

from .._errors import SetupError

LINUX = False
CAN_SHRINK = False
RECHECK = 10.0

Access: TypeAlias = tuple[()]  # new files inherit the directory's permissions
PRIVATE: Access = ()

_NOT_FOUND, _ACCESS_DENIED, _SHARING_VIOLATION = (2, 3), 5, 32
_SHARE_READ_AND_DELETE, _EVENT_MODIFY_STATE, _TOKEN_QUERY, _DRIVE_REMOTE = 5, 2, 8, 4
_NO_HANDLE = wintypes.HANDLE(-1).value


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (("length", wintypes.DWORD), ("descriptor", wintypes.LPVOID), ("inherit", wintypes.BOOL))


kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
kernel32.CreateEventW.restype = kernel32.OpenEventW.restype = kernel32.CreateFileW.restype = wintypes.HANDLE
kernel32.SetEvent.argtypes = [wintypes.HANDLE]


def checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


_lockers: dict[int, object] = {}  # by descriptor, the `lock` that may use it


def close(fd: int) -> None:
    if fd >= 0:
        _lockers.pop(fd, None)
        os.close(fd)


def owns(fd: int) -> bool:
    return True


def disown(lost: int) -> None:
    """Only POSIX programs close every descriptor."""


def close_inherited() -> None:
    """There is no fork."""


def default_directory() -> str:
    # Not under AppData, of which the Microsoft Store's Python gets a private copy. The profile is found
    # from the process's token, so no environment variable can move it.
    token, size = wintypes.HANDLE(), wintypes.DWORD(1024)
    path = ctypes.create_unicode_buffer(size.value)
    process = wintypes.HANDLE(_winapi.GetCurrentProcess())
    checked(_advapi32.OpenProcessToken(process, _TOKEN_QUERY, ctypes.byref(token)))
    try:
        userenv = ctypes.WinDLL("userenv", use_last_error=True)
        if not userenv.GetUserProfileDirectoryW(token, path, ctypes.byref(size)):
            raise SetupError("this user has no profile directory to keep the queues in; set SERIALJOBS_DIR")
    finally:
        kernel32.CloseHandle(token)
    return os.path.join(path.value, ".serialjobs")


def network_filesystem(path: str) -> str | None:
    return "a share" if kernel32.GetDriveTypeW(os.path.splitdrive(path)[0] + "\\") == _DRIVE_REMOTE else None


def prepare_directory(path: str, private: bool) -> Access:
    os.makedirs(path, exist_ok=True)
    return PRIVATE


def open_roster(path: str, access: Access) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_BINARY)


def locker(fd: int) -> tuple[Callable[[], object], Callable[[], object]]:
    """Calls to take the file's lock or raise BlockingIOError, and to release it if it is held."""
    maybe_held = False

    def lock() -> None:
        nonlocal maybe_held
        maybe_held = True
        if not lock_descriptor(fd, blocking=False):
            maybe_held = False
            raise BlockingIOError
        if _lockers.get(fd) is not lock:
            # Signal handlers have called in, closed the descriptor and opened another with its number.
            with suppress(OSError):
                unlock_descriptor(fd)
            raise BlockingIOError

    def unlock() -> None:
        nonlocal maybe_held
        if maybe_held:
            with suppress(OSError):  # an interrupt came before the lock, or after an earlier unlock
                unlock_descriptor(fd)
            maybe_held = False

    _lockers[fd] = lock
    return lock, unlock


def open_lifeline(path: str, access: Access) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT)


def is_alive(path: str) -> bool:
    for _ in range(50):
        # Not _winapi.CreateFile: in older Pythons it finds no path that has a letter outside ASCII.
        handle = kernel32.CreateFileW(
            path, _winapi.GENERIC_READ, _SHARE_READ_AND_DELETE, None, _winapi.OPEN_EXISTING, 0, None
        )
        if handle != _NO_HANDLE:
            _winapi.CloseHandle(handle)
            return False
        error = ctypes.get_last_error()
        if error == _SHARING_VIOLATION or error in _NOT_FOUND:
            return error == _SHARING_VIOLATION
        if error != _ACCESS_DENIED:
            break
        time.sleep(0.001)  # that is also the answer while a file is being deleted
    raise OSError(None, ctypes.FormatError(error), path, error)


def _event_name(path: str) -> str:
    return "Global\\" + os.path.basename(path)  # so that services and desktop programs meet


def bell_exists(path: str) -> bool:
    return True


def ring(path: str, job: int) -> None:
    event = checked(kernel32.OpenEventW(_EVENT_MODIFY_STATE, False, _event_name(path)))
    try:
        kernel32.SetEvent(event)
    finally:
        _winapi.CloseHandle(event)


def _sleep(handles: list[int], milliseconds: int) -> int:
    """The index of the handle that was signalled, or WAIT_TIMEOUT."""
    if not sys.is_finalizing():  # by then Python has closed the Ctrl-C event, which this waits for too
        return _winapi.WaitForMultipleObjects(handles, False, milliseconds)
    array = (wintypes.HANDLE * len(handles))(*handles)
    return checked(kernel32.WaitForMultipleObjects(len(handles), array, False, milliseconds) + 1) - 1


class Bell:
    def __init__(self, path: str, access: Access) -> None:
        # Any user may ring it, since the directory may be shared. A ring only means "look again".
        security = _SecurityAttributes(ctypes.sizeof(_SecurityAttributes))
        descriptor = wintypes.LPVOID()
        convert = _advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
        everyone_rings_and_the_owner_does_all = "D:(A;;0x100002;;;WD)(A;;GA;;;OW)"
        checked(convert(everyone_rings_and_the_owner_does_all, 1, ctypes.byref(descriptor), None))
        try:
            security.descriptor = descriptor
            self.event = checked(
                kernel32.CreateEventW(ctypes.byref(security), False, False, _event_name(path))
            )
        finally:
            kernel32.LocalFree(descriptor)

    def ring(self, job: int) -> None:
        kernel32.SetEvent(self.event)

    def wait(self, lifelines: Mapping[str, int], seconds: float) -> tuple[list[int] | None, list[str]]:
        """Sleep until a ring or a death. Returns the ids rung, or None if not all are known, and the dead."""
        held: dict[int, str] = {}
        try:
            for path, pid in lifelines.items():
                try:
                    held[_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)] = path
                except OSError:  # gone, or another user's: look now and then instead
                    seconds = min(seconds, 0.05)
                if not is_alive(path):  # checked second, in case the pid has been reused
                    return [], [path]
            index = _sleep([self.event, *held], int(seconds * 1000) + 1)
        except InterruptedError:
            time.sleep(0.001)  # clears the mark that an earlier Ctrl-C has left
            return [], []
        finally:
            for handle in held:
                _winapi.CloseHandle(handle)
        if index == _winapi.WAIT_TIMEOUT:
            return [], []
        if index == 0:
            return None, []
        path = list(held.values())[index - 1]
        if is_alive(path):  # the command of `serialjobs run` still has it
            time.sleep(0.01)
        return [], [path]

    def close(self) -> None:
        _winapi.CloseHandle(self.event)
