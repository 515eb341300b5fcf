"""A private mount namespace with an empty /dev/shm, in which a test may mount things and change users."""

import os
import subprocess
import sys
from functools import cache

import pytest


@cache
def _is_possible():
    if sys.platform != "linux" or os.geteuid():
        return False
    trial = "unshare --mount --pid --fork mount -t tmpfs tmpfs /dev/shm && command -v nsenter"
    return subprocess.run(trial, shell=True, capture_output=True).returncode == 0


def become(user, groups=()):
    """In a script: stop being root. The interpreter's own files may be closed to the new user."""
    import encodings.ascii  # noqa: F401

    import psutil  # noqa: F401

    os.setgroups(groups)
    os.setgid(user)
    os.setuid(user)


class Sandbox:
    def __init__(self, programs):
        if not _is_possible():
            pytest.skip("needs root, with unshare, nsenter and the right to mount")
        self.programs = programs
        setup = "mount -t tmpfs tmpfs /dev/shm && echo ready && exec cat"
        keeper = programs.command(["unshare", "--mount", "--propagation", "private", "sh", "-c", setup])
        self.prefix = ["nsenter", "--mount", "--target", keeper.expect("ready").pid, "--"]

    def sh(self, commands):
        return self.programs.command([*self.prefix, "sh", "-ec", commands]).finish()

    def script(self, source, directory=None, prefix=()):
        """With no directory, it uses the default one."""
        env = {**os.environ, "SERIALJOBS_DIR": directory or ""}
        return self.programs.script(source, prefix=[*self.prefix, *prefix], env=env)
