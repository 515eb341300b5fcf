"""Lending sessions, each to one borrower at a time.

psycopg's pool does not fit here: it connects on threads of its own, which turns a refusal into a late
timeout, and it does not survive a fork.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from .._errors import SetupError
from .._locks import yielding_lock
from .connect import Server
from .session import Broken, Rows, Session

T = TypeVar("T")

_SPARE = 3  # idle sessions that are kept, and one more for each that is in use


def is_reentered(lock: threading.RLock) -> bool:
    """Whether the caller is a signal handler or finaliser that has interrupted the lock's owner."""
    return lock._is_owned()  # type: ignore[attr-defined,no-any-return]


class Lease:
    """The right to one session.

    The session's `claim` alone says whose it is, and changes in one step. So whatever an interrupt cuts
    short, `give_back` can follow, any number of times, and never touches a session that has moved on.
    """

    __slots__ = ("last", "pool")

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.last: Session | None = None

    @property
    def session(self) -> Session | None:
        last = self.last
        return last if last and last.claim.get("by") is self else None

    def claim(self, session: Session) -> bool:
        self.last = session
        if session.claim.setdefault("by", self) is not self:
            return False
        self.pool.sessions.add(session)
        self.pool.idle.pop(session, None)
        return True

    def take(self, statement: str) -> Rows:
        """Start afresh on some session, with this statement."""
        pool = self.pool
        self.give_back()
        while True:
            session = next(filter(self.claim, reversed(pool.idle.copy())), None)
            if fresh := session is None:
                self.claim(session := pool.server.connect())
            assert session
            try:
                return session.ask(statement)
            except Broken as error:
                self.discard()
                if fresh:
                    raise pool.server.failure(error) from None
                pool.close_idle()  # the server has restarted, so the others are no better

    def ask(self, statement: str) -> Rows:
        """Go on with the same session, if there is one."""
        if session := self.session:
            with suppress(Broken):
                return session.ask(statement)
            self.discard()
        return self.take(statement)

    def give_back(self) -> Broken | None:
        """Give up its locks and its wait. Returns the error, if they may have been gone already."""
        if not (session := self.session):
            return None
        try:
            if session.busy:
                session.withdraw()
            session.ask("select pg_advisory_unlock_all()")
        except Broken as error:
            self.discard()
            return error
        pool = self.pool
        session.cancelled.clear()
        pool.idle[session] = None
        session.claim.clear()
        if len(pool.idle) > _SPARE:
            pool.close_idle(keep=_SPARE + len(pool.sessions) - len(pool.idle))
        return None

    def discard(self) -> None:
        """Close the session. It stays claimed for good."""
        if session := self.session:
            session.close()
            self.pool.idle.pop(session, None)
            self.pool.sessions.discard(session)
            self.last = None


class Pool:
    def __init__(self, url: str) -> None:
        self.server = Server(url)
        self.sessions: set[Session] = set()
        self.idle: dict[Session, None] = {}  # oldest first
        # Questions go to the server one at a time, so that a crowd of askers needs no crowd of sessions.
        self.desk = yielding_lock()
        self.failed_at, self.failure = 0.0, ""

    def borrow(self, action: Callable[[Lease], T]) -> T:
        lease = Lease(self)
        asked_at = time.monotonic()
        with self.desk:
            if self.failed_at > asked_at:  # or each in the crowd would take as long to find the same
                raise SetupError(self.failure)
            try:
                try:
                    return action(lease)
                finally:
                    lease.give_back()
            except BaseException as error:
                lease.give_back()
                if isinstance(error, SetupError):
                    self.failure, self.failed_at = str(error), time.monotonic()
                raise

    def ask(self, statement: str) -> Rows:
        return self.borrow(lambda lease: lease.take(statement))

    def exclusively(self, lock: str, action: Callable[[], T]) -> T:
        """Act while no other process does so under this lock, unless one has been at it for a second."""

        def act(lease: Lease) -> T:
            lease.take(
                f"do $$ begin set local lock_timeout = 1000; perform pg_advisory_lock({lock}); "
                "exception when lock_not_available then null; end $$"
            )
            return action()

        return self.borrow(act)

    def close_idle(self, keep: int = 0) -> None:
        for session in list(self.idle.copy())[: -keep or None]:
            lease = Lease(self)
            try:
                lease.claim(session)
            finally:
                lease.discard()
