"""From the URL to a session that is safe to lock on."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from .._errors import SetupError
from .session import Broken, Session, first_line, open_session

APPLICATION = "serialjobs"

# A holder that is cut off finds out within 5 s, or 10 if it sends something meanwhile. The server frees
# its key after 18 to 20. The server too must probe early: it counts silence from its own last probe,
# and the client's probes do not count.
_CLIENT_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives": 1,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": 3,
    "tcp_user_timeout": 5000,
}
_SERVER_SETTINGS = {
    "tcp_keepalives_idle": 2,
    "tcp_keepalives_interval": 2,
    "tcp_keepalives_count": 9,
    "tcp_user_timeout": 20000,
    "statement_timeout": 0,
    "lock_timeout": 0,
    "transaction_timeout": 0,
    "idle_session_timeout": 0,
    "synchronous_commit": "on",  # a fencing token must outlast a crash
}


class Server:
    def __init__(self, url: str) -> None:
        # A standby has locks of its own, which the primary does not see.
        fixed = {"application_name": APPLICATION, "target_session_attrs": "primary"}
        self.parameters = {**_CLIENT_DEFAULTS, **_parse(url), **fixed}

    def location(self) -> str:
        host, port, database = (self.parameters.get(name, "") for name in ("host", "port", "dbname"))
        return f"postgresql://{host}{port and f':{port}'}/{database}"

    def failure(self, cause: object) -> SetupError:
        return SetupError(f"cannot use {self.location()}: {first_line(cause)}")

    def connect(self) -> Session:
        session = None
        try:
            session = open_session(self.parameters)
            _set_up(session)
            return session
        except BaseException as error:
            if session:
                session.close()
            if not isinstance(error, psycopg.Error | Broken | OSError | UnicodeError):
                raise
            cause = str(error)
        raise self.failure(cause)  # out here, so that no error with the connection's details is chained


def _parse(url: str) -> dict[str, Any]:
    given: dict[str, Any] = {}
    with suppress(psycopg.Error, ValueError):  # its message would quote the URL
        given = conninfo_to_dict(url)
    # An unescaped @ or / in a password moves a piece of it into these fields.
    host, port, database = (given.get(name, "") for name in ("host", "port", "dbname"))
    if "@" in host + database or port.strip("0123456789,") or not (given or url.endswith("://")):
        raise SetupError(
            "SERIALJOBS_URL is not a PostgreSQL URL like postgresql://user:password@host:5432/database; "
            "percent-encode any @, / or % in the password"
        )
    return given


def _set_up(session: Session) -> None:
    if session.wire.server_version < 140000:
        raise Broken("serialjobs needs PostgreSQL 14 or later")
    [[pid, visible]] = session.ask(
        "select pg_backend_pid(), current_setting('track_activities')::bool and "
        "pg_size_bytes(current_setting('track_activity_query_size')) >= 1024"
    )
    if int(pid or 0) != session.pid:
        raise Broken(
            "it is behind a pooling proxy such as PgBouncer, which would hand one job's lock to another; "
            "connect to the server itself"
        )
    if visible != b"t":
        raise Broken("serialjobs needs track_activities on, and track_activity_query_size of 1kB or more")
    settings = ", ".join(f"('{name}', '{value}')" for name, value in _SERVER_SETTINGS.items())
    session.ask(
        f"select set_config(name, value, false) from (values {settings}) as wanted (name, value) "
        f"where current_setting(name, true) is not null; listen {APPLICATION}_{session.pid}"
    )
    with suppress(Broken):  # drops killed waiters from the queue; servers on Windows lack it
        session.ask("set client_connection_check_interval = 250")
