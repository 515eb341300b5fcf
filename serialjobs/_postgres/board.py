"""What other hosts see, with no table to put it in.

A job's session holds one advisory lock on its id, and holds or awaits another on its key. All else is a
label: a comment in front of a session's latest statement, which pg_stat_activity shows to others.
A label describes a job, or is a page of its process's bulletin.
"""

from __future__ import annotations

import math
import re
import struct
import time
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._model import FUNCTION_BYTES, KEY_BYTES, MESSAGE_BYTES, THREAD_BYTES, Digest, Record, Ref, Ticket
from .connect import APPLICATION
from .session import Rows

# A label must fit the first 1024 bytes of a statement, in base64.
_JOB = struct.Struct(f"<4Q3d{KEY_BYTES + 1}p{FUNCTION_BYTES + 1}p{THREAD_BYTES + 1}p{MESSAGE_BYTES + 1}p65p")
_NOTE = struct.Struct("<?4QB")
_NOTES_PER_PAGE = 21
_LABEL = re.compile(rb"/\*serialjobs (job|page)1 ([\w+/=]+)\n\*/")

ON_SERVER = 1  # a Ref's slot once its job has a session; before that, only its own process knows it

# The two views are read one after the other, so a new session may be only in the second.
SURVEY = f"""
select pid, a.query, extract(epoch from a.state_change),
       l.objsubid, l.classid, l.objid, l.granted, extract(epoch from l.waitstart)
from pg_stat_activity a
full join (select * from pg_locks where locktype = 'advisory' and mode = 'ExclusiveLock') l using (pid)
where (a.application_name = '{APPLICATION}' or a.pid is null)
and coalesce(l.database, a.datid) = (select oid from pg_database where datname = current_database())
"""


def _signed(number: int, bits: int) -> int:
    return number - (number >> bits - 1 << bits)


def key_lock(key: Digest) -> str:
    return f"'{_signed(key[0], 64)}'::bigint"


def gate_lock(key: Digest) -> str:
    """Held for a moment by a process that decides who may wait for the key."""
    return key_lock(key[::-1])


def id_lock(job: int) -> str:
    return f"{job >> 32}, '{_signed(job & 0xFFFFFFFF, 32)}'::int"


def session_of(job: int) -> str:
    """A query for the pid of the job's session."""
    return (
        "select pid from pg_locks where locktype = 'advisory' and mode = 'ExclusiveLock' and objsubid = 2 "
        f"and classid = {job >> 32} and objid = {job & 0xFFFFFFFF}"
    )


def _label(kind: str, data: bytes) -> str:
    return f"/*serialjobs {kind}1 {b2a_base64(data).decode()}*/"


def job_label(ticket: Ticket, birth: int, message: bytes, progress: float | None) -> str:
    backend, key = ticket.backend, ticket.key
    data = _JOB.pack(
        *(ticket.id, key.digest[1], backend.pid, birth),
        *(ticket.queued_at, ticket.started_at or 0, math.nan if progress is None else progress),
        *(key.label, ticket.function, ticket.thread.encode(errors="replace"), message),
        (backend.host or "").encode(errors="replace"),
    )
    return _label("job", data)


def pages(edges: Iterable[tuple[int, Ref]], tallies: Iterable[tuple[int, int]]) -> Sequence[str]:
    notes = [_NOTE.pack(True, holder, job.id, *job.digest, job.slot) for holder, job in edges]
    notes += [_NOTE.pack(False, job, count, 0, 0, 0) for job, count in tallies]
    starts = range(0, len(notes), _NOTES_PER_PAGE)
    return [_label("page", b"".join(notes[start : start + _NOTES_PER_PAGE])) for start in starts]


class Entry(NamedTuple):
    since: float  # when it began to wait at the server; minus infinity once it has the lock
    record: Record


class Board:
    """One reading of the server."""

    def __init__(self, rows: Rows) -> None:
        self.entries: list[Entry] = []
        self.tallies: dict[int, int] = {}  # how many more of its process wait behind a job, by its id
        self.edges: list[tuple[int, Ref]] = []  # holder's id, target
        self.torn: set[int] = set()  # jobs that began between the reading of labels and that of locks
        sessions: dict[bytes | None, Rows] = {}
        for row in rows:
            sessions.setdefault(row[0], []).append(row)
        for locks in sessions.values():
            label = _LABEL.match(locks[0][1] or b"")
            data = a2b_base64(label[2]) if label else b""
            if label and label[1] == b"page":
                self._read_page(data)
                data = b""
            self._read_job(locks, data)

    def _read_page(self, data: bytes) -> None:
        for is_edge, job, other, high, low, slot in _NOTE.iter_unpack(data):
            if is_edge:
                self.edges.append((job, Ref((high, low), other, slot)))
            else:
                self.tallies[job] = other

    def _read_job(self, locks: Rows, data: bytes) -> None:
        by_form = {row[3]: (int(row[4] or 0) << 32 | int(row[5] or 0), row) for row in locks}
        if b"1" not in by_form or b"2" not in by_form:
            return
        job, _ = by_form[b"2"]
        high, (_, query, idle_since, *_, granted, waiting_since) = by_form[b"1"]
        since = -math.inf if granted == b"t" else float(waiting_since or math.inf)
        started = float(idle_since or time.time()) if granted == b"t" else None
        if data and (fields := _JOB.unpack(data))[0] == job:
            _, low, pid, birth, queued, own_start, progress, *texts = fields
            key, function, thread, message, host = [text.decode(errors="ignore") for text in texts]
            progress = None if math.isnan(progress) else progress
            ref, started = Ref((high, low), job, ON_SERVER), own_start or started
            record = Record(
                ref, key, function, thread, pid, queued, started, progress, message or None, host, birth
            )
        else:
            hidden = query == b"<insufficient privilege>"
            function = "another role's" if hidden else "?"
            record = Record(Ref((high, 0), job, ON_SERVER), "?", function, "", 0, time.time(), started)
            if not hidden:
                self.torn.add(job)
        self.entries.append(Entry(since, record))
