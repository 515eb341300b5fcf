"""From a job to its process, if that is really the one behind its pid."""

import socket
from contextlib import suppress

import psutil

from .._identity import birth
from .._model import Record


def process_of(job: Record) -> psutil.Process | None:
    """None for another host or PID namespace, or a pid that has ended or been reused."""
    if not job.birth or job.host not in (None, socket.gethostname()):
        return None
    try:
        # Made before the check: from here on psutil itself refuses to signal a reused pid.
        process = psutil.Process(job.pid)
    except (psutil.Error, OverflowError):
        return None
    return process if birth(job.pid) == job.birth else None


def process_id(job: Record) -> tuple[str | None, int, int]:
    """Equal for the jobs of one process."""
    return job.host, job.pid, job.birth


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
