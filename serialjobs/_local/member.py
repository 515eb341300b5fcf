"""This process's membership of a scratch directory: its files, its news for the others, and their deaths."""

from __future__ import annotations

import os
from collections import deque
from contextlib import suppress

from .._errors import SetupError
from .._messages import log, name_job, too_many_jobs
from .._model import Record, Ref, Ticket
from .directory import Directory
from .markers import Markers
from .presence import BACK, EVERYONE, FRONT, Presence
from .roster import Roster
from .system import system
from .table import PATIENTLY, Busy, Table

Ring = tuple[int, int, int]  # process, bell, id


class Member:
    """Methods that take a roster run under the table lock."""

    def __init__(self, directory: str | None) -> None:
        self.pid = os.getpid()
        self.directory = Directory(directory)
        self.table = Table(self.directory, self._may_reset, self._wake_everyone_later)
        self.tickets: set[Ticket] = set()
        self.presence: Presence | None = None
        self.markers: Markers | None = None
        # Left over from under the lock, where nothing may log or call out.
        self.dead: deque[Record] = deque()
        self.rings: dict[object, Ring] = {}
        self.unfinished: set[Ticket] = set()  # left while a paused process had the lock

    def _ring_later(self, ring: Ring) -> None:
        self.rings[object()] = ring  # never merged with an equal one, which may be on its way already

    def _pass_on_news(self, leaving: Ticket | None = None) -> None:
        unreachable = False
        for token, ring in self.rings.copy().items():
            try:
                if ring[1] and self.presence:
                    self.presence.wake(*ring)
                elif ring[1]:
                    system.ring(self.directory.bell(*ring[:2]), ring[2])
            except OSError as error:
                if error.errno is None:
                    raise
                unreachable = unreachable or ring[2] != EVERYONE
            self.rings.pop(token, None)  # only now, so that an interrupt cannot lose it
        if unreachable and leaving and self._is_only(leaving):
            self._withdraw(remove_files=True)  # the successor watches our lifeline too
        elif unreachable:
            with suppress(SetupError):
                self._notice_wipe(thorough=True)
        if self.dead:
            self._report_the_dead()

    def _is_only(self, ticket: Ticket) -> bool:
        """Whether this process can play dead without harm to another job of its own."""
        return self.tickets <= {ticket} and self.unfinished <= {ticket}

    # The dead

    def _is_alive(self, process: int) -> bool:
        presence = self.presence
        return (presence is not None and process == presence.process) or self.directory.is_alive(process)

    def _is_live(self, roster: Roster, job: Ref) -> bool:
        return roster.holds(job.slot, job.id) and self._is_alive(roster.process(job.slot))

    def _bury(self, roster: Roster, slot: int) -> None:
        """Nobody needs a ring: whoever waited for this entry is watching its lifeline."""
        record = roster.read(slot) if roster.is_job(slot) else None
        roster.remove(slot)
        if record:
            self.dead.append(record)

    def _sweep(self, roster: Roster) -> None:
        """Clear away the entries and the files of every dead process."""
        dead = set()
        for process in self.directory.processes():
            with suppress(PermissionError):  # another user's, who died while making it
                if not self._is_alive(process):
                    dead.add(process)
        if dead:
            for slot in roster.entries():
                if roster.process(slot) in dead:
                    self._bury(roster, slot)
        for process in dead:
            self.directory.remove_files(process)

    def _report_the_dead(self) -> None:
        jobs = []
        with suppress(IndexError):
            while True:
                jobs.append(self.dead.popleft())
        jobs.sort(key=lambda job: job.started_at is None)
        for job in jobs[:20]:
            state = "waited for" if job.started_at is None else "ran on"
            log.warning("%s died while it %s %r; the queue goes on", name_job(job), state, job.key)
        if jobs[20:]:
            log.warning("%d more jobs died with their processes", len(jobs) - 20)

    def _make_room(self, roster: Roster, ticket: Ticket) -> Roster:
        self._sweep(roster)
        if grown := (roster if roster.has_room() else self.table.grow(roster)):
            return grown
        raise too_many_jobs(ticket)

    # This process's files

    def _arrive(self, roster: Roster) -> Presence:
        self._sweep(roster)
        self.markers = self.markers or Markers(self.directory)
        presence = Presence(self.directory, self._due)
        if self.presence:  # made meanwhile by a signal handler
            presence.close(remove_files=True)
        self.presence = self.presence or presence
        return self.presence

    def _withdraw(self, remove_files: bool = False) -> None:
        presence, self.presence = self.presence, None
        if presence:
            presence.close(remove_files)

    def _notice_wipe(self, thorough: bool) -> None:
        opening = self.table.opening
        if opening is None:
            return
        if opening.is_wiped() or (thorough and self.presence and not self.presence.is_intact()):
            with self.table.replacing:
                if opening is self.table.opening:
                    if self.presence and not (
                        system.owns(self.presence.lifeline) and self.presence.is_intact()
                    ):
                        self._withdraw()
                    if self.markers and self.markers.fd >= 0 and not system.owns(self.markers.fd):
                        self.markers = None
                    self.table.reopen(opening)

    def _may_reset(self, roster: Roster) -> bool:
        """Whether a roster that we cannot read may be started afresh without the risk of an overlap."""
        if system.LINUX and roster.other_version() is None:
            self.markers = self.markers or Markers(self.directory)
            return not self.markers.has_crowd(roster.inode)  # the other running jobs have their markers
        own = self.presence.process if self.presence else None
        return not any(self.directory.is_alive(other) for other in self.directory.processes() - {own})

    def _wake_everyone_later(self) -> None:
        for process in self.directory.processes():
            for bell in (FRONT, BACK):
                self._ring_later((process, bell, EVERYONE))

    def _due(self, tickets: list[Ticket]) -> list[Ticket]:
        """Those that should look again, where a bell does not say who it rang for."""

        def pick(roster: Roster, _: None) -> list[Ticket]:
            return [t for t in tickets if not roster.holds(t.slot, t.id) or roster.was_rung(t.slot)]

        try:
            return self.table.run(pick, None, PATIENTLY)
        except (Busy, SetupError):
            return tickets
        finally:
            self._pass_on_news()

    def lifelines(self, ticket: Ticket) -> list[int]:
        assert self.presence and self.markers
        return [fd for fd in (self.presence.lifeline, self.markers.fd) if fd >= 0]

    def close(self) -> None:
        if self.pid != os.getpid():
            system.close_inherited()
            self.table.close(inherited=True)
            return
        self._withdraw(remove_files=not self.unfinished)
        self.unfinished.clear()
        markers, self.markers = self.markers, None
        if markers:
            markers.close()
        self.table.close(inherited=False)
