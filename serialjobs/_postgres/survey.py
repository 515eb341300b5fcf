"""The server's queues and this process's lines as one: listings, obstacles and deadlocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from .. import _deadlock
from .._model import Digest, Key, Obstacle, Record, Ref
from . import board
from .line import Lines, Place
from .pool import Lease


class Survey:
    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self.clock = itertools.count()
        self.latest = (-1, board.Board([]))  # when the reading began, and what it found

    def read(self) -> board.Board:
        """A reading that began after this call. A crowd of callers shares one."""
        asked_at = next(self.clock)

        def read(lease: Lease) -> board.Board:
            if self.latest[0] < asked_at:
                began = next(self.clock)
                for _ in range(5):
                    reading = board.Board(lease.ask(board.SURVEY))
                    if all(map(self.lines.is_ours, reading.torn)):
                        break
                self.latest = (began, reading)
            return self.latest[1]

        return self.lines.pool.borrow(read)

    def jobs(self, key: Key | None) -> list[Record]:
        reading = self.read()
        return self._merge(reading, key, self.lines.members(key.digest) if key else self._all_own())

    def _all_own(self) -> Iterable[Place]:
        return self.lines.places.copy().values()

    def _merge(self, reading: board.Board, key: Key | None, own: Iterable[Place]) -> list[Record]:
        """Other processes' jobs as the server has them, and these of our own, each queue in its order."""
        since = {entry.record.ref.id: entry.since for entry in reading.entries}
        ranked = []
        for rank, job in reading.entries:
            if not self.lines.is_ours(job.ref.id) and (key is None or job.ref.digest[0] == key.digest[0]):
                unlisted = 0 if job.started_at else reading.tallies.get(job.ref.id, 0)
                text = key.text if key and not job.pid else job.key  # its label was not to be had
                ranked.append((job.ref.digest[0], rank, job._replace(key=text, unlisted=unlisted)))
        taken = {queue for queue, _, job in ranked if job.started_at}
        for place in own:
            if not (place.ticket.target or place.ticket.lost):
                job = place.record()
                if job.ref.digest[0] in taken:  # so it had not started when the server was read
                    job = job._replace(started_at=None)
                rank = -math.inf if job.started_at else since.get(job.ref.id, math.inf)
                ranked.append((job.ref.digest[0], rank, job))
        names = {queue: job.key for queue, _, job in ranked if job.pid}
        ranked.sort(key=lambda entry: (names.get(entry[0], "?"), *entry[:2]))
        return [job for *_, job in ranked]

    def obstacle(self, place: Place) -> Obstacle:
        ticket, reading = place.ticket, self.read()
        if target := ticket.target:
            own = self.lines.places.get(target.id)
            jobs = self._merge(reading, None, [own] if own else [])
            return Obstacle(next((job for job in jobs if job.ref.id == target.id), None))
        # Only a line's first two can be at the server, so the rest need no more than counting.
        members = self.lines.members(ticket.key.digest)
        position = members.index(place) if place in members else len(members)
        jobs = self._merge(reading, ticket.key, [*members[: min(position, 2)], place])
        ahead = list(itertools.takewhile(lambda job: job.ref.id != ticket.id, jobs))
        if not ahead:
            return Obstacle(None)
        return Obstacle(ahead[0], sum(1 + job.unlisted for job in ahead) + max(position - 2, 0) - 1)

    def check_for_deadlock(self, holders: Sequence[Ref], target: Ref) -> None:
        """The server finds none of ours, because each key has a session of its own."""
        reading = self.read()
        jobs = {job.ref.id: job for job in self._merge(reading, None, self._all_own())}
        rank = {job: position for position, job in enumerate(jobs)}

        def edges(key: Digest) -> list[_deadlock.Edge]:
            return [
                (jobs[holder].ref, awaited)
                for holder, awaited in reading.edges
                if holder in jobs and jobs[holder].ref.digest == key
            ]

        def delays(one: Ref, other: Ref) -> bool:
            absent = -1 if other.slot == board.ON_SERVER else math.inf  # over, or has yet to come
            return one.id in rank and rank[one.id] <= rank.get(other.id, absent)

        if target.id in jobs:
            _deadlock.check(holders, target, edges, delays, lambda job: jobs[job.id])
