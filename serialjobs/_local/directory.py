"""The scratch directory: where it is, whether it will do, and the names of the files in it."""

from __future__ import annotations

import errno
import os
import re
from contextlib import suppress

from .._errors import SetupError
from .system import system

_PROCESS_FILE = re.compile(r"serialjobs\.([0-9a-f]{16})\.\w+")


class Directory:
    def __init__(self, chosen: str | None) -> None:
        self.is_default = chosen is None
        if chosen is None:
            self.path = system.default_directory()
        else:
            chosen = os.path.expanduser(chosen)
            if not os.path.isabs(chosen):
                raise SetupError(
                    f"SERIALJOBS_DIR is {chosen!r}, which would be another queue in each working directory; "
                    "give an absolute path"
                )
            self.path = os.path.realpath(chosen)
        self.roster = os.path.join(self.path, "serialjobs.roster")
        self._prefix = os.path.join(self.path, "serialjobs.")
        self.access = system.PRIVATE

    def prepare(self) -> None:
        if not self.is_default and (kind := system.network_filesystem(self.path)):
            raise SetupError(
                f"{self.path} is on a network filesystem ({kind}), where jobs on other hosts would look "
                "dead; use a local directory, or SERIALJOBS_URL for several hosts"
            )
        self.access = system.prepare_directory(self.path, self.is_default)

    def explain(self, error: OSError) -> BaseException:
        if error.errno is None:  # a signal handler's TimeoutError, say
            return error
        if error.errno in (errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS):
            cause = f"its filesystem lacks file locks or named pipes ({error.strerror})"
        elif error.errno == errno.EEXIST:
            cause = "it is not a directory"
        else:
            cause = str(error)
        return SetupError(f"cannot keep the queues in {self.path}: {cause}; mend that, or set SERIALJOBS_DIR")

    def lifeline(self, process: int) -> str:
        return f"{self._prefix}{process:016x}.life"

    def bell(self, process: int, number: int) -> str:
        return f"{self._prefix}{process:016x}.bell{number}"

    def is_alive(self, process: int) -> bool:
        return system.is_alive(self.lifeline(process))

    def processes(self) -> set[int]:
        """Those that have files here, alive or not."""
        return {
            int(match[1], 16) for name in os.listdir(self.path) if (match := _PROCESS_FILE.fullmatch(name))
        }

    def remove_files(self, process: int) -> None:
        for path in (self.bell(process, 1), self.bell(process, 2), self.lifeline(process)):
            with suppress(OSError):  # gone already, or another user's in a sticky directory
                os.unlink(path)
