"""`serialjobs list`."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import sys
import time
import unicodedata
from collections.abc import Callable

import psutil

from .._config import current_backend
from .._job import Job
from .._keys import literal
from .._messages import duration, printable, redact
from .._model import Record
from .processes import process_of

FIELDS = "id key function state pid host thread queued_at started_at progress message".split()
_HEADINGS = "ID STATE WAITED RAN PID USER STATUS CPU MEM FUNCTION".split()


def show(key: str | None, as_json: bool, watch: bool) -> int:
    terminal = sys.stdout.isatty()
    redraw = watch and terminal and not as_json
    if redraw and sys.platform == "win32":
        os.system("")  # has the console interpret escape sequences from here on
    try:
        if redraw:
            print("\x1b[?1049h", end="")  # the alternate screen
        while True:
            jobs = current_backend().jobs(None if key is None else literal(key))
            if as_json:
                lines = [
                    json.dumps([{name: getattr(job, name) for name in FIELDS} for job in map(Job, jobs)])
                ]
            else:
                lines = _table(jobs, key)
            if terminal and not as_json:
                columns, rows = shutil.get_terminal_size()
                if redraw and len(lines) > rows:
                    lines[rows - 1 :] = [f"and {len(lines) - rows + 1} more lines"]
                lines = [_clip(line, columns - redraw) for line in lines]
            if redraw:
                print("\x1b[H" + "\x1b[K\n".join(lines) + "\x1b[J", end="", flush=True)
            else:
                print("\n".join(lines), flush=True)
            if not watch:
                return 0
            time.sleep(1)
    except KeyboardInterrupt:
        return 0 if watch else 130
    finally:
        if redraw:
            print("\x1b[?1049l", end="", flush=True)


def _table(jobs: list[Record], key: str | None) -> list[str]:
    backend = current_backend()
    count = len(jobs) + sum(job.unlisted for job in jobs)
    lines = [
        f"{count or 'no'} job{'' if count == 1 else 's'}{'' if key is None else f' on {key!r}'} "
        f"in {backend.location()}, seen as user {_user()}"
    ]
    if not jobs:
        return [printable(lines[0])]
    now = time.time()
    facts: dict[tuple[int, int], list[str]] = {}
    rows = []
    for job in jobs:
        if (job.pid, job.birth) not in facts:
            facts[job.pid, job.birth] = _inspect(job)
        rows.append(
            [
                str(job.ref.id),
                Job(job).state,
                duration((job.started_at or now) - job.queued_at),
                duration(now - job.started_at) if job.started_at else "-",
                f"{job.pid}@{job.host}" if job.host else str(job.pid),
                *facts[job.pid, job.birth][:-1],
                job.function,
            ]
        )
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)][:-1]
    layout = "  " + "".join(f"{{:{width}}} " for width in widths) + "{}"
    lines += ["", layout.format(*_HEADINGS)]
    for _, queue in itertools.groupby(zip(jobs, rows, strict=True), key=lambda pair: pair[0].ref.digest):
        shown = set()
        for position, (job, row) in enumerate(queue):
            if not position:
                lines.append(job.key)
            lines.append(layout.format(*row))
            if job.progress is not None or job.message:
                lines.append(f"      {_bar(job.progress)}{job.message or ''}")
            if (command := facts[job.pid, job.birth][-1]) and job.pid not in shown:
                shown.add(job.pid)
                lines.append(f"      $ {command}")
            if job.unlisted:
                lines.append(f"      and {job.unlisted} more waiting in this process")
    return [printable(line) for line in lines]


def _bar(progress: float | None) -> str:
    return "" if progress is None else f"[{'#' * int(progress * 20):.<20}] {progress:.0%} "


def _user() -> str:
    return _ask(psutil.Process().username, "?")


def _inspect(job: Record) -> list[str]:
    """User, status, CPU time, memory and command line."""
    process = process_of(job)
    if process is None:
        return ["-", "-", "-", "-", ""]
    with process.oneshot():
        status = _ask(lambda: str(process.status()), "?")
        return [
            _ask(process.username, "?"),
            "STOPPED" if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else status,
            _ask(lambda: duration(sum(process.cpu_times()[:2])), "?"),
            _ask(lambda: f"{process.memory_info().rss / 2**20:.0f} MB", "?"),
            _ask(lambda: redact(" ".join(process.cmdline())), ""),
        ]


def _ask(question: Callable[[], str], default: str) -> str:
    try:
        return question()
    except (psutil.Error, OSError):  # it has ended, or is another user's
        return default


def _clip(line: str, columns: int) -> str:
    if line.isascii() and len(line) <= columns:
        return line
    ends = list(itertools.accumulate(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in line))
    return line if ends[-1] <= columns else line[: sum(end <= columns - 3 for end in ends)] + "..."
