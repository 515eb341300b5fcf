"""Run a function's calls one at a time, in arrival order, across threads, tasks and processes."""

from ._config import configure
from ._decorator import serialized
from ._errors import (
    DeadlockError,
    JobCancelled,
    QueueFull,
    SerialJobsError,
    SetupError,
    TurnLost,
    WaitTimeout,
)
from ._job import Job, active_jobs, current_job
from ._submit import JobFuture, submit

__version__ = "0.1.0"

__all__ = [
    "DeadlockError",
    "Job",
    "JobCancelled",
    "JobFuture",
    "QueueFull",
    "SerialJobsError",
    "SetupError",
    "TurnLost",
    "WaitTimeout",
    "active_jobs",
    "configure",
    "current_job",
    "serialized",
    "submit",
]
