"""`serialjobs cancel`."""

from __future__ import annotations

from contextlib import suppress

import psutil

from .._config import current_backend
from .._errors import SerialJobsError, WaitTimeout
from .._job import Job
from .._messages import name_job
from .._model import Record
from .processes import process_of
from .run import LABEL

GRACE = 5.0  # seconds between asking a process to end and forcing it


def cancel(job_id: int, kill: bool) -> int:
    backend = current_backend()
    jobs = backend.jobs(None)
    job = next((job for job in jobs if job.ref.id == job_id), None)
    if job is None or not backend.cancel(job.ref):
        raise SerialJobsError(f"there is no live job {job_id} in {backend.location()}")
    if job.started_at is None:
        print(f"cancelled {name_job(job)}, which was waiting for {job.key!r}")
    elif not kill:
        print(
            f"asked {name_job(job)} to stop; it runs on unless it checks cancel_requested, or you add --kill"
        )
    else:
        _kill(job, jobs)
    return 0


def _kill(job: Record, jobs: list[Record]) -> None:
    process = process_of(job)
    if process is None:
        raise SerialJobsError(
            f"asked {name_job(job)} to stop, but sent no signal: that pid is not its process here. It runs "
            "on another host or in another PID namespace, or its process has ended and left a command running"
        )
    for other in jobs:
        if (other.pid, other.birth) == (job.pid, job.birth) and other is not job:
            print(f"{name_job(other)}, {Job(other).state} on {other.key!r}, goes with the process")
    try:
        # The job of `serialjobs run` is its command, which would outlive a wrapper killed by force.
        family = [*(process.children(recursive=True) if job.function.startswith(LABEL) else ()), process]
        for action, manner in ((_terminate, "terminated"), (psutil.Process.kill, "killed")):
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    action(member)
            with suppress(WaitTimeout):
                Job(job).wait(GRACE)
                print(f"{manner} {name_job(job)}")
                return
    except psutil.NoSuchProcess:
        print(f"{name_job(job)} has ended by itself")
        return
    except psutil.AccessDenied:
        raise SerialJobsError(f"not allowed to signal {name_job(job)}; try as its user") from None
    raise SerialJobsError(f"{name_job(job)} still has the turn, although its process was killed")


def _terminate(process: psutil.Process) -> None:
    process.terminate()
    if process.status() == psutil.STATUS_STOPPED:  # it would not see the signal
        process.resume()
