"""The roster's binary layout. Nothing outside this file knows an offset.

The file is a row of equal cells. The first is the header; each other holds one entry, and one bucket of
a hash table. A bucket chains the first entries of its queues, and each queue is a doubly linked list.
Besides jobs there are two kinds of entry, in queues of their own: watches on a job's end, and the edges
that deadlock detection follows.

A process may die between any two writes. So an entry exists from the one write that sets its id, until
the one that clears it, and every link can be derived from the entries. A writer clears the header's SIZE
while the links are in flux; whoever finds it cleared rebuilds them.
"""

from __future__ import annotations

import math
import mmap
import os
import struct
from collections.abc import Iterator

from .._model import FUNCTION_BYTES, KEY_BYTES, MESSAGE_BYTES, THREAD_BYTES, Digest, Record, Ref

CELL_BYTES = 640
_CELL = CELL_BYTES // 8  # a slot is the index of a cell's first 8-byte word; 0, the header's, means none

# The header. Word 0 stays unused, because Windows locks the file's first byte.
_BRAND, _VERSION, _SIZE, _NEXT_ID, _FREE, _ENTRIES, _WRITER = range(1, 8)
_OUR_BRAND = int.from_bytes(b"serialjb")
_OUR_VERSION = 1

# A cell. TAIL, LENGTH and CHAIN count only in a queue's first entry. NEXT also links the free cells.
(_BUCKET, _ID, _SEAL, _HIGH, _LOW, _PROCESS, _PID, _BIRTH, _QUEUED, _STARTED) = range(10)
(_PREVIOUS, _NEXT, _TAIL, _LENGTH, _CHAIN, _CANCELLED, _FLAGS, _PROGRESS) = range(10, 18)
_TEXTS = f"{KEY_BYTES + 1}p{FUNCTION_BYTES + 1}p{THREAD_BYTES + 1}p"
_NEW = struct.Struct(f"=6Q2d64x{_TEXTS}x")  # from SEAL on, up to the length of the message
_WHOLE = struct.Struct(f"=8x7Q2d48xQd{_TEXTS}{MESSAGE_BYTES + 1}p")
_MESSAGE = struct.Struct(f"={MESSAGE_BYTES + 1}p")
_EDGE = struct.Struct("=6Q")  # in place of the message
_MESSAGE_AT = CELL_BYTES - _MESSAGE.size

# FLAGS. The lowest two bits hold the number of the bell that wakes the entry's owner.
_BELL, _RUNG, _WATCHED, _NOT_A_JOB, _HAS_PROGRESS = 3, 4, 8, 16, 32

_WATCHES, _EDGES = 0x5741544348, 0x4544474553


class Damaged(Exception):
    """The links contradict each other."""


def watches_of(job_id: int) -> Digest:
    return job_id, _WATCHES


def edges_of(key: Digest) -> Digest:
    return key[0] ^ _EDGES, key[1]


def decode(cell: bytes, slot: int) -> Record:
    job, _, high, low, _, pid, birth, queued, started, flags, progress, *texts = _WHOLE.unpack(cell)
    key, function, thread, message = [text.decode(errors="ignore") for text in texts]
    return Record(
        Ref((high, low), job, slot),
        key,
        function,
        thread,
        pid,
        queued if math.isfinite(queued) else 0.0,
        started if started and math.isfinite(started) else None,
        progress if flags & _HAS_PROGRESS and 0 <= progress <= 1 else None,
        message or None,
        None,
        birth,
    )


class Roster:
    """A view of the mapped file. All changes but an owner's `start` need the table lock."""

    def __init__(self, memory: mmap.mmap | bytearray, inode: int = 0) -> None:
        self.inode = inode
        self.size = len(memory)
        self.capacity = self.size // CELL_BYTES - 1
        self._bytes = memoryview(memory)[: (self.capacity + 1) * CELL_BYTES]
        self._words = self._bytes.cast("Q")
        self._floats = self._bytes.cast("d")

    def revoke(self) -> None:
        """Make every further use raise ValueError."""
        self._words.release()
        self._floats.release()
        self._bytes.release()

    # The file as a whole

    def sign_in(self, pid: int) -> bool:
        """Note who has the lock. False, with nothing noted, if the roster needs mending first."""
        words = self._words
        if words[_SIZE] != self.size or words[_BRAND] != _OUR_BRAND or words[_VERSION] != _OUR_VERSION:
            return False
        words[_WRITER] = pid
        return True

    def writer(self) -> int:
        return self._words[_WRITER]

    def is_ours(self) -> bool:
        return self._words[_BRAND] == _OUR_BRAND and self._words[_VERSION] == _OUR_VERSION

    def other_version(self) -> int | None:
        words = self._words
        return (
            words[_VERSION] if words[_BRAND] == _OUR_BRAND and _OUR_VERSION < words[_VERSION] < 999 else None
        )

    def is_empty(self) -> bool:
        return not self._words[_ENTRIES]

    def has_room(self) -> bool:
        return bool(self._words[_FREE])

    def stamp(self) -> None:
        """Make the header ours. The entries prove themselves by their seals, so they may stay."""
        words = self._words
        words[_SIZE] = words[_NEXT_ID] = 0
        words[_VERSION], words[_BRAND] = _OUR_VERSION, _OUR_BRAND

    def rebuild(self) -> None:
        """Derive every link from the entries, and drop the entries that are damaged."""
        words = self._words
        words[_SIZE] = 0
        entries = self.entries()
        words[_CELL + _BUCKET :: _CELL] = memoryview(bytes(8 * self.capacity)).cast("Q")
        used = set(entries)
        free = 0
        for slot in range(self.capacity * _CELL, 0, -_CELL):
            if slot not in used:
                words[slot + _ID], words[slot + _NEXT] = 0, free
                free = slot
        for slot in entries:
            self._link(slot, words[slot + _HIGH], words[slot + _LOW])
            words[slot + _FLAGS] |= _RUNG
        if not 0 < words[_NEXT_ID] < 1 << 52:
            # A random start keeps an id from before a reboot or a wipe from meaning a later job.
            words[_NEXT_ID] = 1 + int.from_bytes(os.urandom(4)) % 900_000_000
        if entries:
            words[_NEXT_ID] = max(words[_NEXT_ID], words[entries[-1] + _ID] + 1)
        words[_FREE], words[_ENTRIES] = free, len(entries)
        words[_SIZE] = self.size

    def entries(self) -> list[int]:
        """Every whole entry, oldest first. Follows no link, so it is safe without the lock."""
        ids = self._words[_CELL + _ID :: _CELL].tolist()
        found = {job: slot for cell, job in enumerate(ids, 1) if job and self._sealed(slot := cell * _CELL)}
        return [found[job] for job in sorted(found) if job < 1 << 52]

    # Queues

    def take_id(self) -> tuple[int, int]:
        """The slot and the id that the next entry will have, so that its owner knows them beforehand."""
        words = self._words
        slot, job = words[_FREE], words[_NEXT_ID]
        if slot % _CELL or words[slot + _ID] or not 0 < job < 1 << 52:
            raise Damaged
        words[_NEXT_ID] = job + 1
        return slot, job

    def add(
        self,
        slot: int,
        job: int,
        key: Digest,
        owner: tuple[int, int, int],
        now: float,
        texts: tuple[bytes, bytes, bytes] | None,
    ) -> int:
        """Put an entry at the end of a queue, and return its predecessor. Only jobs have texts."""
        words = self._words
        high, low = key
        process, pid, birth = owner
        text, function, thread = texts or (b"", b"", b"")
        words[_SIZE] = 0
        words[_FREE] = words[slot + _NEXT]
        seal = job ^ high ^ low ^ process
        _NEW.pack_into(
            self._bytes,
            (slot + _SEAL) * 8,
            seal,
            high,
            low,
            process,
            pid,
            birth,
            now,
            0,
            text,
            function,
            thread,
        )
        if not texts:
            words[slot + _FLAGS] = _NOT_A_JOB
        words[slot + _ID] = job
        previous = self._link(slot, high, low)
        words[_ENTRIES] += 1
        words[_SIZE] = self.size
        return previous

    def _link(self, slot: int, high: int, low: int) -> int:
        words = self._words
        bucket = (high % self.capacity + 1) * _CELL + _BUCKET
        first = words[bucket] and words[self._find(high, low)]
        words[slot + _NEXT] = 0
        if not first:
            words[slot + _PREVIOUS] = 0
            words[slot + _TAIL] = slot
            words[slot + _LENGTH] = 1
            words[slot + _CHAIN] = words[bucket]
            words[bucket] = slot
            return 0
        tail = words[first + _TAIL]
        if words[tail + _NEXT] or not self._precedes(tail, slot):
            raise Damaged
        words[slot + _PREVIOUS] = tail
        words[tail + _NEXT] = words[first + _TAIL] = slot
        words[first + _LENGTH] += 1
        return tail

    def remove(self, slot: int) -> list[int]:
        """Take an entry out, and return those to wake: its successor, and the watches on it."""
        words = self._words
        previous, following = words[slot + _PREVIOUS], words[slot + _NEXT]
        pointer = self._find(words[slot + _HIGH], words[slot + _LOW])
        first = words[pointer]
        if (words[previous + _NEXT] if previous and first else first) != slot or (
            words[following + _PREVIOUS] if following else words[first + _TAIL]
        ) != slot:
            raise Damaged
        woken = list(self.queue(watches_of(words[slot + _ID]))) if words[slot + _FLAGS] & _WATCHED else []
        words[_SIZE] = 0
        words[slot + _ID] = 0
        if following:
            words[following + _PREVIOUS] = previous
            if not words[following + _FLAGS] & _NOT_A_JOB:
                woken.append(following)
        if previous:
            words[previous + _NEXT] = following
            words[first + _LENGTH] -= 1
            if not following:
                words[first + _TAIL] = previous
        elif following:
            words[following + _TAIL] = words[slot + _TAIL]
            words[following + _LENGTH] = words[slot + _LENGTH] - 1
            words[following + _CHAIN] = words[slot + _CHAIN]
            words[pointer] = following
        else:
            words[pointer] = words[slot + _CHAIN]
        words[slot + _NEXT] = words[_FREE]
        words[_FREE] = slot
        words[_ENTRIES] -= 1
        words[_SIZE] = self.size
        return woken

    def _find(self, high: int, low: int) -> int:
        """The index of the word that points to a queue's first entry; that word is 0 if there is none."""
        words = self._words
        pointer = (high % self.capacity + 1) * _CELL + _BUCKET
        steps = 0
        while first := words[pointer]:
            if words[first + _HIGH] == high and words[first + _LOW] == low and words[first + _ID]:
                break
            pointer = first + _CHAIN
            if (steps := steps + 1) > self.capacity or first % _CELL:
                raise Damaged
        return pointer

    def first(self, key: Digest) -> int:
        return self._words[self._find(*key)]

    def length(self, key: Digest) -> int:
        first = self.first(key)
        return first and self._words[first + _LENGTH]

    def queue(self, key: Digest) -> Iterator[int]:
        slot = self.first(key)
        while slot:
            yield slot
            slot, previous = self._words[slot + _NEXT], slot
            if slot and not self._precedes(previous, slot):
                raise Damaged

    def previous(self, slot: int) -> int:
        words = self._words
        previous = words[slot + _PREVIOUS]
        if previous:
            sound = words[previous + _NEXT] == slot and self._precedes(previous, slot)
        else:
            sound = words[self._find(words[slot + _HIGH], words[slot + _LOW])] == slot
        if not sound:
            raise Damaged
        return previous

    def is_first(self, slot: int) -> bool:
        """Safe without the lock: the header, read last, shows whether a writer was at work."""
        return not self.previous(slot) and self._words[_SIZE] == self.size

    def is_last(self, slot: int) -> bool:
        return not self._words[slot + _NEXT]

    def _precedes(self, one: int, other: int) -> bool:
        words = self._words
        return (
            0 < words[one + _ID] < words[other + _ID]
            and words[one + _HIGH] == words[other + _HIGH]
            and self._sealed(one)
        )

    def _sealed(self, slot: int) -> bool:
        words = self._words
        mixed = words[slot + _ID] ^ words[slot + _HIGH] ^ words[slot + _LOW] ^ words[slot + _PROCESS]
        return words[slot + _SEAL] == mixed

    # One entry

    def holds(self, slot: int, job: int) -> bool:
        return 0 < slot <= self.capacity * _CELL and self._words[slot + _ID] == job

    def process(self, slot: int) -> int:
        return self._words[slot + _PROCESS]

    def pid(self, slot: int) -> int:
        return self._words[slot + _PID]

    def is_job(self, slot: int) -> bool:
        return not self._words[slot + _FLAGS] & _NOT_A_JOB

    def copy(self, slot: int) -> bytes:
        """The entry's cell, for `decode` to read once the lock is released."""
        return self._bytes[slot * 8 : slot * 8 + CELL_BYTES].tobytes()

    def read(self, slot: int) -> Record:
        return decode(self.copy(slot), slot)

    def start(self, slot: int, now: float) -> None:
        self._floats[slot + _STARTED] = now

    def has_started(self, slot: int) -> bool:
        return bool(self._words[slot + _STARTED])

    def cancel(self, slot: int) -> None:
        self._words[slot + _CANCELLED] = self._words[slot + _ID]  # no stray byte can pass for this

    def is_cancelled(self, slot: int) -> bool:
        return self._words[slot + _CANCELLED] == self._words[slot + _ID]

    def set_bell(self, slot: int, bell: int) -> None:
        self._words[slot + _FLAGS] = self._words[slot + _FLAGS] & ~(_BELL | _RUNG) | bell

    def ring(self, slot: int) -> tuple[int, int, int]:
        """Note that the entry is due to look again, and return its process, its bell and its id."""
        words = self._words
        words[slot + _FLAGS] |= _RUNG
        return words[slot + _PROCESS], words[slot + _FLAGS] & _BELL, words[slot + _ID]

    def was_rung(self, slot: int) -> bool:
        return bool(self._words[slot + _FLAGS] & _RUNG)

    def set_watched(self, slot: int) -> None:
        self._words[slot + _FLAGS] |= _WATCHED

    def report(self, slot: int, message: bytes, progress: float | None) -> None:
        _MESSAGE.pack_into(self._bytes, slot * 8 + _MESSAGE_AT, message)
        self._floats[slot + _PROGRESS] = progress or 0.0
        flags = self._words[slot + _FLAGS] & ~_HAS_PROGRESS
        self._words[slot + _FLAGS] = flags if progress is None else flags | _HAS_PROGRESS

    def set_edge(self, slot: int, holder: Ref, target: Ref) -> None:
        _EDGE.pack_into(self._bytes, slot * 8 + _MESSAGE_AT, *holder[1:], *target[1:], *target.digest)

    def edge(self, slot: int, key: Digest) -> tuple[Ref, Ref]:
        job, place, awaited, its_place, high, low = _EDGE.unpack_from(self._bytes, slot * 8 + _MESSAGE_AT)
        return Ref(key, job, place), Ref((high, low), awaited, its_place)
