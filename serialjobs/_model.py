"""What the callers and the back ends share: keys, tickets, records, and the interface between them."""

from __future__ import annotations

import os
import struct
import unicodedata
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol

# How many bytes of each text a listing keeps. Only the listing is shortened: a key is its digest.
KEY_BYTES, FUNCTION_BYTES, THREAD_BYTES, MESSAGE_BYTES = 183, 111, 39, 159

MAX_JOBS = 1_000_000

Digest = tuple[int, int]
_split_digest = struct.Struct("<QQ").unpack


def to_label(text: str, limit: int) -> bytes:
    data = text.encode(errors="backslashreplace")
    if len(data) <= limit:
        return data
    return (data[: limit - 3].decode(errors="ignore") + "…").encode()


class Key:
    """A key's text, and the digest by which every process knows it."""

    __slots__ = ("digest", "label", "text")

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a key must be text, not {type(text).__name__}")
        if not text:
            raise ValueError("a key must not be empty")
        # "й" is one code point from a keyboard and two from a macOS file name.
        self.text = text = unicodedata.normalize("NFC", text)
        self.digest: Digest = _split_digest(
            blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()
        )
        self.label = to_label(text, KEY_BYTES)


class Ref(NamedTuple):
    """Finds one job again, from any process. Ids are not reused, so a stale one finds nothing."""

    digest: Digest
    id: int
    slot: int  # where the back end keeps the job


class Record(NamedTuple):
    """One job, as of the moment it was read."""

    ref: Ref
    key: str
    function: str
    thread: str
    pid: int
    queued_at: float
    started_at: float | None
    progress: float | None = None
    message: str | None = None
    host: str | None = None
    birth: int = 0  # tells the job's process from any other with its pid
    unlisted: int = 0  # waiting jobs of the same process and key that the server knows only by their number


class Ticket:
    """This process's claim on one place in one key's queue, or its watch on the end of a `target` job."""

    __slots__ = (  # noqa: RUF023
        "backend", "key", "function", "thread", "max_waiting", "on_loop", "target", "earlier", "wake",
        "blocking", "users", "leaving", "id", "slot", "queued_at", "started_at", "behind", "lost", "private",
        "marked_at",
    )  # fmt: skip

    def __init__(
        self,
        backend: Backend,
        key: Key,
        function: bytes,
        thread: str,
        max_waiting: int | None = None,
        on_loop: bool = False,
    ) -> None:
        # The caller's part.
        self.backend = backend
        self.key = key
        self.function = function
        self.thread = thread
        self.max_waiting = max_waiting
        self.on_loop = on_loop  # the caller is a task, whose thread must not be kept
        self.target: Ref | None = None
        self.earlier: Sequence[Ticket] = ()  # the keys that the same call took before this one
        self.wake: Callable[[], object] | None = None  # means "look again"; any thread may call it
        self.blocking = False  # a thread sleeps for this ticket, and can listen for the wake-up itself
        self.users: list[object] = []  # the call that joined, and those nested in it
        self.leaving = False
        # The back end's part.
        self.id = 0
        self.slot = 0
        self.queued_at = 0.0
        self.started_at: float | None = None
        self.behind = False  # a sibling is known to be in the way
        self.marked_at = 0.0  # since when an unlisted job has been in the way
        self.lost: str | None = None
        self.private: Any = None

    def ref(self) -> Ref:
        return Ref(self.key.digest, self.id, self.slot)

    def record(self) -> Record:
        return Record(
            self.ref(),
            self.key.text,
            self.function.decode(),
            self.thread,
            self.backend.pid,
            self.queued_at,
            self.started_at,
            host=self.backend.host,
        )


class Obstacle(NamedTuple):
    """What keeps a ticket waiting."""

    holder: Record | None
    others: int = 0  # jobs ahead of the ticket, besides the holder
    note: str = ""  # the cause, where there is no holder to name
    exact: bool = True  # else the counting stopped at `others`


class Backend(Protocol):
    """Keeps the queues: on this machine, or on a PostgreSQL server.

    A call may be cut short by an exception at any instant, so `advance` and `leave` can be repeated.
    """

    pid: int
    host: str | None
    remote: bool  # its methods wait for a network, so tasks call them on a worker thread
    tickets: set[Ticket]  # all that have been advanced and have not left

    def advance(self, ticket: Ticket) -> float | None:
        """Join if need be, and look. None means the turn has come, or the target is over.

        Otherwise `ticket.wake` is called when that may have changed, and the result is how long to
        sleep at most. Raises QueueFull, JobCancelled or SetupError.
        """

    def listen(self, ticket: Ticket, seconds: float) -> bool:
        """Sleep on a blocking caller's behalf until a wake-up, or decline with False."""

    def leave(self, ticket: Ticket) -> None:
        """Give the place up, whatever state it is in, and wake the successor."""

    def announce(self, notices: list[Ticket], holders: Sequence[Ref], target: Ref) -> bool:
        """Tell everyone that `holders` cannot end before `target`, or raise DeadlockError.

        The news stands until the tickets added to `notices` leave. False means try again.
        """

    def location(self) -> str:
        """The directory or the server, for people to read."""

    def obstacle(self, ticket: Ticket) -> Obstacle: ...

    def jobs(self, key: Key | None) -> list[Record]:
        """The live jobs, key by key, each queue in its order."""

    def refresh(self, ticket: Ticket) -> Record: ...

    def cancel(self, job: Ref) -> bool: ...

    def cancel_requested(self, job: Ref) -> bool: ...

    def report(self, job: Ref, message: bytes, progress: float | None) -> None: ...

    def fencing_token(self, job: Ref) -> int | None: ...

    def lifelines(self, ticket: Ticket) -> list[int]:
        """The descriptors that keep the ticket's turn alive in any process that inherits them."""

    def close(self) -> None:
        """Let go of everything. In a forked child, touch nothing that the parent still uses."""


def is_inherited(backend: Backend) -> bool:
    """Whether this is a forked child looking at its parent's back end."""
    return backend.pid != os.getpid()
