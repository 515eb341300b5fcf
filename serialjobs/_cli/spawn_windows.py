"""Starts a command so that it never outlasts the turn, even if this wrapper is killed.

The wrapper and its descendants form a job object, which ends them all when the wrapper is killed. The
command inherits the lifeline, so the turn lasts through the moment that this takes.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import atexit
import ctypes
import msvcrt
import os
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from ctypes import wintypes
from subprocess import Popen

from .._local.windows import checked, kernel32

_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000


def spawn(command: list[str], environment: dict[str, str], lifelines: list[int]) -> Popen[bytes]:
    kernel32.CreateJobObjectW.restype = wintypes.HANDLE
    group = wintypes.HANDLE(checked(kernel32.CreateJobObjectW(None, None)))
    _limit(group, _KILL_ON_CLOSE)
    checked(kernel32.AssignProcessToJobObject(group, wintypes.HANDLE(_winapi.GetCurrentProcess())))
    atexit.register(_limit, group, 0)  # after a normal end, what the command left running may stay
    for fd in lifelines:
        with suppress(OSError):  # a socket, which has no such descriptor
            os.set_handle_inheritable(msvcrt.get_osfhandle(fd), True)
    for number in (signal.SIGINT, signal.SIGBREAK):  # the console sends these to the command itself
        signal.signal(number, lambda *_: None)
    return Popen([shutil.which(command[0]) or command[0], *command[1:]], env=environment, close_fds=False)


def wait(child: Popen[bytes], pass_on: Callable[[int], None]) -> int:
    return ctypes.c_int32(child.wait()).value  # sys.exit takes a status such as 0xC0000005 only as signed


def _limit(group: wintypes.HANDLE, flags: int) -> None:
    # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only LimitFlags, the fifth 32-bit word, is set.
    limits = (wintypes.DWORD * (36 if sys.maxsize > 2**32 else 28))(0, 0, 0, 0, flags)
    checked(kernel32.SetInformationJobObject(group, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits)))
