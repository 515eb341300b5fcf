"""Connections to the server.

psycopg's pool does not fit here: it connects on threads of its own, which turns a refusal into a late
timeout, and it does not survive a fork.
"""

from __future__ import annotations

import os
import selectors
import socket
import sys
from _thread import RLock
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import DiagnosticField, ExecStatus

from .._errors import SetupError

APPLICATION = "serialjobs"
Rows = list[list[bytes | None]]

# A holder that is cut off finds out after 5 s of silence (10 s at worst). The server frees its key after 20.
_CLIENT_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives": 1,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": 3,
    "tcp_user_timeout": 5000,
}
_SERVER_SETTINGS = {
    "tcp_keepalives_idle": 14,
    "tcp_keepalives_interval": 2,
    "tcp_keepalives_count": 3,
    "tcp_user_timeout": 20000,
    "statement_timeout": 0,
    "lock_timeout": 0,
    "transaction_timeout": 0,
    "idle_session_timeout": 0,
    "idle_in_transaction_session_timeout": 0,
    "synchronous_commit": "on",  # a fencing token must outlast a crash
}
_ANSWER_WITHIN = 15.0  # seconds, for a statement that waits for no lock
_MOST_IDLE = 3
_QUERY_CANCELED = b"57014"

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Broken(Exception):
    """The session is of no more use."""


class Interrupted(Broken):
    """Somebody cancelled the statement."""


class Session:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.connection = psycopg.connect(**parameters, autocommit=True)
        self.wire = self.connection.pgconn
        self.socket = self.wire.socket
        self.busy = False
        self.label = ""  # goes in front of each statement, where other hosts can read it
        self.cancelled: set[bytes] = set()  # the ids that it has been told to stop
        self.farewell: list[str] = []
        farewell = self.farewell
        self.connection.add_notice_handler(
            lambda notice: (
                farewell.append(notice.message_primary or "")
                if notice.severity_nonlocalized == "FATAL"
                else None
            )
        )

    def ask(self, statement: str) -> Rows:
        """Run a statement that may be repeated, and that waits for no lock."""
        while True:
            with suppress(Interrupted):  # a cancel meant for an earlier wait
                if self.busy:  # an interrupt came before the last answer
                    self._answer()
                self.send(statement)
                return self._answer()

    def _answer(self) -> Rows:
        while (rows := self.receive()) is None:
            if not self.sleep(_ANSWER_WITHIN):
                raise Broken(f"no answer in {_ANSWER_WITHIN:g} s")
        return rows

    def send(self, statement: str) -> None:
        self.busy = True
        try:
            self.wire.send_query((self.label + statement).encode())
            while self.wire.flush():
                self.sleep(0.01)
        except psycopg.Error as error:
            raise Broken(_first_line(error)) from None

    def receive(self) -> Rows | None:
        """The answer, or None if it has not come yet."""
        wire = self.wire
        try:
            while not wire.is_busy():
                result = wire.get_result()
                if result is None:
                    break
                self.result = result
            else:
                return None
        except psycopg.Error as error:
            raise Broken(_first_line(error)) from None
        self.busy = False
        result = self.result
        if result.status == ExecStatus.FATAL_ERROR:
            kind = Interrupted if result.error_field(DiagnosticField.SQLSTATE) == _QUERY_CANCELED else Broken
            raise kind(_first_line(result.get_error_message()))
        return [
            [result.get_value(row, field) for field in range(result.nfields)] for row in range(result.ntuples)
        ]

    def sleep(self, seconds: float | None, bell: socket.socket | None = None) -> bool:
        """Wait for the server or the bell, and take in what the server has sent. False if it sent nothing."""
        with _Selector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            if bell:
                selector.register(bell, selectors.EVENT_READ)
            if not any(key.fd == self.socket for key, _ in selector.select(seconds)):
                return False
        try:
            self.wire.consume_input()
            while notification := self.wire.notifies():
                self.cancelled.add(notification.extra)
        except psycopg.Error as error:
            raise Broken(self.farewell[0] if self.farewell else _first_line(error)) from None
        if self.farewell:
            raise Broken(self.farewell[0])
        return True

    def check(self) -> None:
        """Raise Broken if the connection is known to have ended. Sends nothing."""
        while self.sleep(0):
            pass


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


class Sessions:
    def __init__(self, url: str) -> None:
        self.parameters = _parse(url)
        self.idle: list[Session] = []

    def location(self) -> str:
        host, port, database = (self.parameters.get(name, "") for name in ("host", "port", "dbname"))
        return f"postgresql://{host}{port and f':{port}'}/{database}"

    def failure(self, cause: object) -> SetupError:
        text = _first_line(cause)
        if password := self.parameters.get("password"):
            text = text.replace(password, "***")
        return SetupError(f"cannot use {self.location()}: {text}")

    def take(self, statement: str | None, label: str = "") -> tuple[Session, Rows]:
        """A session that has run the statement. The caller gives it back, or closes it."""
        while True:
            try:
                session, fresh = self.idle.pop(), False
            except IndexError:
                session, fresh = self._connect(), True
            session.label = label
            try:
                session.check()
                return session, session.ask(statement) if statement else []
            except BaseException as error:
                close(session)
                if not isinstance(error, Broken):
                    raise
                if fresh:
                    raise self.failure(error) from None
                self.close()  # the server has restarted, so the other idle ones are no better

    def ask(self, statement: str) -> Rows:
        session, rows = self.take(statement)
        self._keep(session)
        return rows

    def give_back(self, session: Session) -> None:
        """Release its locks. Raises Broken if they were gone already, or may have been."""
        if session not in _open:
            return
        try:
            session.label = ""
            session.ask("select pg_advisory_unlock_all()")
        except BaseException:
            close(session)
            raise
        self._keep(session)

    def _keep(self, session: Session) -> None:
        session.cancelled.clear()
        if len(self.idle) < _MOST_IDLE:
            self.idle.append(session)
        else:
            close(session)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                close(self.idle.pop())

    def _connect(self) -> Session:
        session = cause = None
        try:
            session = _open_session(self.parameters)
            self._set_up(session)
            return session
        except BaseException as error:
            if session:
                close(session)
            if not isinstance(error, psycopg.Error | Broken):
                raise
            cause = str(error)
        raise self.failure(cause)  # out here, so that no error with the connection's details is chained

    def _set_up(self, session: Session) -> None:
        if session.wire.server_version < 140000:
            raise Broken("serialjobs needs PostgreSQL 14 or later")
        [[pid, standby, visible]] = session.ask(
            "select pg_backend_pid(), pg_is_in_recovery(), current_setting('track_activities')::bool and "
            "pg_size_bytes(current_setting('track_activity_query_size')) >= 1024"
        )
        if int(pid or 0) != session.wire.backend_pid:
            raise Broken(
                "it is behind a pooling proxy such as PgBouncer, which would hand one job's lock to another; "
                "connect to the server itself"
            )
        if standby == b"t":
            raise Broken("it is a standby, whose locks the primary does not see")
        if visible != b"t":
            raise Broken("serialjobs needs track_activities on, and track_activity_query_size of 1kB or more")
        settings = ", ".join(f"('{name}', '{value}')" for name, value in _SERVER_SETTINGS.items())
        session.ask(
            f"select set_config(name, value, false) from (values {settings}) as wanted (name, value) "
            f"where current_setting(name, true) is not null; listen {APPLICATION}_{session.wire.backend_pid}"
        )
        with suppress(Broken):  # drops killed waiters from the queue; servers on Windows lack it
            session.ask("set client_connection_check_interval = 250")


def _parse(url: str) -> dict[str, Any]:
    given: dict[str, Any] = {}
    with suppress(psycopg.Error, ValueError):  # its message would quote the URL
        given = conninfo_to_dict(url)
    # An unescaped @ or / in a password moves a piece of it into these fields.
    misread = "@" in given.get("host", "") + given.get("dbname", "") or given.get("port", "").strip(
        "0123456789,"
    )
    if misread or not (given or url.endswith("://")):
        raise SetupError(
            "SERIALJOBS_URL is not a PostgreSQL URL like postgresql://user:password@host:5432/database; "
            "percent-encode any @, / or % in the password"
        )
    return {**_CLIENT_DEFAULTS, **given, "application_name": APPLICATION}


# A forked child must drop every connection, or it would keep a dead parent's locks alive.
_open: set[Session] = set()
_forking = RLock()
_forks: list[object] = [None]  # replaced at each fork


def _open_session(parameters: dict[str, Any]) -> Session:
    while True:
        with _forking:
            last_fork = _forks[0]
        session = Session(parameters)
        with _forking:
            if last_fork is _forks[0]:
                _open.add(session)
                return session
        session.connection.close()  # a child may have its socket without knowing it


def close(session: Session) -> None:
    """End the session, and with it its locks and its place at the server."""
    if session.busy and session in _open:
        with suppress(psycopg.Error):  # else the server would notice only at its next check
            session.connection.cancel_safe(timeout=1)
    with _forking:
        session.connection.close()
        _open.discard(session)


def drop_inherited() -> None:
    _forking._at_fork_reinit()  # type: ignore[attr-defined]
    while _open:
        session = _open.pop()
        with open(os.devnull, "rb") as nowhere:  # so that closing it sends the server no goodbye
            os.dup2(nowhere.fileno(), session.socket, inheritable=False)
        session.connection.close()


def _before_fork() -> None:
    _forking.acquire()
    _forks[0] = object()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_forking.release, after_in_child=drop_inherited)
