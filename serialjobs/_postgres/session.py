"""One connection to the server.

It is driven through libpq's non-blocking calls, so that a wait for a lock needs no thread of its own.
"""

from __future__ import annotations

import os
import select
import socket
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import psycopg
from psycopg.errors import Diagnostic
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from .._locks import ThreadLock

Rows = list[list[bytes | None]]

_ANSWER_WITHIN = 15.0  # seconds, for a statement that waits for no job
_QUERY_CANCELED = b"57014"


class Broken(Exception):
    """The session is of no more use."""


class Interrupted(Broken):
    """Somebody cancelled the statement."""


def readable(descriptors: Collection[int], seconds: float | None) -> list[int]:
    """Wait for input or an error on any of them."""
    if sys.platform == "win32":
        return select.select(descriptors, [], [], seconds)[0]
    else:
        poll = select.poll()
        for descriptor in descriptors:
            poll.register(descriptor, select.POLLIN)
        return [descriptor for descriptor, _ in poll.poll(None if seconds is None else seconds * 1000)]


class Session:
    """Its methods raise Broken, and any of them may follow one that an interrupt cut short."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.connection = psycopg.connect(**parameters, autocommit=True)
        self.wire = self.connection.pgconn
        self.socket = self.wire.socket
        self.pid = self.wire.backend_pid
        self.opener = os.getpid()
        self.claim: dict[str, object] = {}  # for the pool
        self.result: PGresult | None = None
        self.cancelled: set[bytes] = set()  # the ids of the jobs that it has been told to stop
        self.farewell: list[str] = []
        self.connection.add_notice_handler(partial(_note_farewell, self.farewell))

    @property
    def busy(self) -> bool:
        return self.wire.transaction_status == TransactionStatus.ACTIVE

    def ask(self, statement: str) -> Rows:
        """Run a statement that may be repeated, and that waits for no job."""
        while True:
            try:
                if self.busy:  # an interrupt came before the last answer
                    self._answer()
                self.send(statement)
                return self._answer()
            except Interrupted:  # by a cancel that was meant for an earlier wait
                pass

    def _answer(self) -> Rows:
        while (rows := self.receive()) is None:
            if not self._take_in(_ANSWER_WITHIN):
                raise Broken(f"no answer in {_ANSWER_WITHIN:g} s")
        return rows

    def send(self, statement: str) -> None:
        self.result = None
        try:
            self.wire.send_query(statement.encode())
            while self.wire.flush():
                self._take_in(0.01)
        except psycopg.Error as error:
            raise self._broken(error) from None

    def receive(self) -> Rows | None:
        """The answer to the last statement, or None if it has not been taken in yet."""
        wire = self.wire
        while not wire.is_busy():
            if (result := wire.get_result()) is None:
                break
            self.result = result
        else:
            return None
        if (result := self.result) is None:
            return []
        if result.status == ExecStatus.FATAL_ERROR:
            kind = Interrupted if result.error_field(DiagnosticField.SQLSTATE) == _QUERY_CANCELED else Broken
            raise kind(first_line(result.get_error_message()))
        fields = range(result.nfields)
        return [[result.get_value(row, field) for field in fields] for row in range(result.ntuples)]

    def check(self) -> None:
        """Take in what has come, which raises if the connection is known to have ended. Sends nothing."""
        while self._take_in(0):
            pass

    def _take_in(self, seconds: float) -> bool:
        try:
            # Not self.socket: libpq closes a broken one, and its number may be another file's by now.
            if not readable((self.wire.socket,), seconds):
                return False
            self.wire.consume_input()
            while notification := self.wire.notifies():
                self.cancelled.add(notification.extra)
        except psycopg.Error as error:
            raise self._broken(error) from None
        if self.farewell:
            raise Broken(self.farewell[0])
        return True

    def _broken(self, error: psycopg.Error) -> Broken:
        return Broken(self.farewell[0] if self.farewell else first_line(error))

    def withdraw(self) -> None:
        """End the statement that is under way. The lock that it waits for may be granted all the same."""
        deadline = time.monotonic() + _ANSWER_WITHIN
        with suppress(Interrupted):
            self.check()
            # The server drops a cancel that overtakes its statement, so one may not be enough.
            while self.receive() is None:
                if time.monotonic() > deadline:
                    raise Broken("the server does not let go")
                try:
                    self.connection.cancel_safe(timeout=1)
                except (psycopg.Error, OSError) as error:
                    raise Broken(first_line(error)) from None
                while self._take_in(0.02) and self.receive() is None:
                    pass

    def sever(self) -> None:
        """End the connection under a caller that may be in the middle of using it."""
        with suppress(psycopg.Error, OSError), socket.socket(fileno=socket.dup(self.wire.socket)) as twin:
            twin.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with _forking:
            self.connection.close()


def _note_farewell(farewell: list[str], notice: Diagnostic) -> None:
    if notice.severity_nonlocalized == "FATAL":
        farewell.append(notice.message_primary or "")


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


# A forked child must drop every connection, or it would keep a dead parent's locks alive.
_opened: WeakSet[Session] = WeakSet()
_forking = ThreadLock()
_last_fork = object()


def open_session(parameters: dict[str, Any]) -> Session:
    with _forking:
        last_fork = _last_fork
    session = Session(parameters)
    with _forking:
        if last_fork is not _last_fork:  # a child has its socket without knowing it; this time forks wait
            session.close()
            session = Session(parameters)
        _opened.add(session)
    return session


def drop_inherited() -> None:
    _forking._at_fork_reinit()  # type: ignore[attr-defined]
    for session in list(_opened):
        if session.opener != os.getpid():
            # The socket is swapped first, so that closing it sends the server no goodbye.
            with suppress(psycopg.Error), open(os.devnull, "rb") as nowhere:
                os.dup2(nowhere.fileno(), session.wire.socket, inheritable=False)
            session.connection.close()


def _note_fork() -> None:
    global _last_fork
    _last_fork = object()


if sys.platform != "win32":  # `before` hooks run last first
    os.register_at_fork(before=_note_fork)
    os.register_at_fork(
        before=_forking.acquire, after_in_parent=_forking.release, after_in_child=drop_inherited
    )
