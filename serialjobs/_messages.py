"""The logger, and the wording that errors, warnings and listings share."""

import logging
import re
import time

from ._errors import JobCancelled, QueueFull
from ._model import MAX_JOBS, Obstacle, Record, Ticket

log = logging.getLogger("serialjobs")


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def duration(seconds: float) -> str:
    seconds = max(seconds, 0.0)  # the wall clock may have stepped back
    if seconds < 10:
        return f"{round(seconds, 2):g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def name_job(job: Record) -> str:
    host = f" on {job.host}" if job.host else ""
    return printable(f"job {job.ref.id} ({job.function}, pid {job.pid}{host})")


def name_key(ticket: Ticket) -> str:
    return repr(ticket.key.label.decode())


def describe(obstacle: Obstacle) -> str:
    holder, others, note, exact = obstacle
    if holder is None:
        return note or "the job that was in the way has just ended"
    if holder.started_at is None:
        text = f"{name_job(holder)} has not started yet"
    else:
        text = f"{name_job(holder)} has run for {duration(time.time() - holder.started_at)}"
    if not others:
        return text
    return f"{text}; {'' if exact else 'at least '}{others} more {'is' if others == 1 else 'are'} ahead"


def queue_full(ticket: Ticket, obstacle: Obstacle) -> QueueFull:
    return QueueFull(
        f"no room to wait for {name_key(ticket)} (max_waiting={ticket.max_waiting}): {describe(obstacle)}"
    )


def too_many_jobs(ticket: Ticket) -> QueueFull:
    return QueueFull(f"no room for a job on {name_key(ticket)}: {MAX_JOBS:,} jobs are live already")


def cancelled(ticket: Ticket, obstacle: Obstacle) -> JobCancelled:
    return JobCancelled(
        f"job {ticket.id} was cancelled while it waited for {name_key(ticket)}: {describe(obstacle)}"
    )


def redact(text: str) -> str:
    """Hide the passwords in URLs and connection strings."""
    text = re.sub(r"(://[^:/@\s]*):\S*@", r"\1:***@", text)
    return re.sub(r"(?i)(password\s*=\s*)('(\\.|[^'])*'|[^\s&]+)", r"\1***", text)
