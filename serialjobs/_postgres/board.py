"""What sessions show of themselves, with no table to put it in.

A job's session holds one advisory lock on its id, and holds or awaits another on its key. All else is a
label: a comment in front of the session's latest statement, which pg_stat_activity shows to others.
A label describes a job, counts a process's further waiters on a key, or announces deadlock edges.
"""

from __future__ import annotations

import math
import re
import struct
import time
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import NamedTuple

from .._model import FUNCTION_BYTES, KEY_BYTES, MESSAGE_BYTES, THREAD_BYTES, Digest, Record, Ref, Ticket
from .sessions import APPLICATION, Rows

# Each must fit the first 1024 bytes of a statement, in base64.
_JOB = struct.Struct(f"<5Q3d{KEY_BYTES + 1}p{FUNCTION_BYTES + 1}p{THREAD_BYTES + 1}p{MESSAGE_BYTES + 1}p65p")
_TALLY = struct.Struct("<3Q")
HOLDERS_PER_LABEL = 64
_LABEL = re.compile(rb"/\*serialjobs (job|tally|edges)1 ([\w+/=]+) \*/")

ON_SERVER = 1  # a Ref's slot once its job has a session; before that, only its own process knows it

SURVEY = f"""
select a.pid, a.query, extract(epoch from a.state_change),
       l.objsubid, l.classid, l.objid, l.granted, extract(epoch from l.waitstart)
from pg_stat_activity a
left join pg_locks l on l.pid = a.pid and l.locktype = 'advisory' and l.mode = 'ExclusiveLock'
where a.application_name = '{APPLICATION}' and a.datname = current_database()
"""


def _signed(number: int, bits: int) -> int:
    return number - (number >> bits - 1 << bits)


def key_lock(key: Digest) -> str:
    return f"'{_signed(key[0], 64)}'::bigint"


def id_lock(job: int) -> str:
    return f"{job >> 32}, '{_signed(job & 0xFFFFFFFF, 32)}'::int"


def session_of(job: int) -> str:
    """A query for the pid of the job's session."""
    return (
        "select pid from pg_locks where locktype = 'advisory' and mode = 'ExclusiveLock' and objsubid = 2 "
        f"and classid = {job >> 32} and objid = {job & 0xFFFFFFFF}"
    )


def _label(kind: str, data: bytes) -> str:
    return f"/*serialjobs {kind}1 {b64encode(data).decode()} */"


def job_label(ticket: Ticket, process: int, birth: int, message: bytes, progress: float | None) -> str:
    backend, key = ticket.backend, ticket.key
    numbers = (
        ticket.id,
        key.digest[1],
        process,
        backend.pid,
        birth,
        ticket.queued_at,
        ticket.started_at or 0,
    )
    texts = (key.label, ticket.function, ticket.thread.encode(errors="replace"), message)
    progress = math.nan if progress is None else progress
    return _label("job", _JOB.pack(*numbers, progress, *texts, (backend.host or "").encode(errors="replace")))


def tally_label(key: Digest, process: int, count: int) -> str:
    return _label("tally", _TALLY.pack(key[0], process, count))


def edges_label(holders: Sequence[Ref], target: Ref) -> str:
    numbers = (*target.digest, target.id, target.slot, *(holder.id for holder in holders))
    return _label("edges", struct.pack(f"<{len(numbers)}Q", *numbers))


class Entry(NamedTuple):
    since: float  # when it began to wait at the server; minus infinity once it has the lock
    process: int
    record: Record


class Board:
    """One reading of the server."""

    def __init__(self, rows: Rows) -> None:
        self.torn = False  # a session moved on between the reading of its label and of its locks
        self.entries: list[Entry] = []
        self.tallies: dict[tuple[int, int], int] = {}  # by the first half of the key's digest, and process
        self.edges: list[tuple[int, Ref]] = []  # holder's id, target
        sessions: dict[bytes | None, Rows] = {}
        for row in rows:
            sessions.setdefault(row[0], []).append(row)
        for locks in sessions.values():
            label = _LABEL.match(locks[0][1] or b"")
            kind, data = (label[1], b64decode(label[2])) if label else (b"", b"")
            if kind == b"tally":
                key, process, count = _TALLY.unpack(data)
                self.tallies[key, process] = count
            elif kind == b"edges":
                high, low, target, slot, *holders = struct.unpack(f"<{len(data) // 8}Q", data)
                self.edges += [(holder, Ref((high, low), target, slot)) for holder in holders]
            else:
                self._read_job(locks, data)

    def _read_job(self, locks: Rows, data: bytes) -> None:
        by_form = {row[3]: (int(row[4] or 0) << 32 | int(row[5] or 0), row) for row in locks}
        if b"1" not in by_form or b"2" not in by_form:
            return
        job, _ = by_form[b"2"]
        high, (_, query, idle_since, *_, granted, waiting_since) = by_form[b"1"]
        since = -math.inf if granted == b"t" else float(waiting_since or math.inf)
        started = float(idle_since or time.time()) if granted == b"t" else None
        if data and (fields := _JOB.unpack(data))[0] == job:
            _, low, process, pid, birth, queued, own_start, progress, *texts = fields
            key, function, thread, message, host = [text.decode(errors="ignore") for text in texts]
            record = Record(
                Ref((high, low), job, ON_SERVER),
                key,
                function,
                thread,
                pid,
                queued,
                own_start or started,
                None if math.isnan(progress) else progress,
                message or None,
                host,
                birth,
            )
            self.entries.append(Entry(since, process, record))
        elif query == b"<insufficient privilege>":
            record = Record(
                Ref((high, 0), job, ON_SERVER), "?", "another role's", "", 0, time.time(), started
            )
            self.entries.append(Entry(since, 0, record))
        else:
            self.torn = True
