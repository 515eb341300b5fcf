"""One call's way through the queues: what the caller holds already, joining and leaving."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextvars import ContextVar, copy_context
from logging import DEBUG
from types import FrameType

from ._caller import identify, stack, wrappers
from ._config import current_backend
from ._errors import DeadlockError, TurnLost
from ._messages import log, name_key
from ._model import Backend, Key, Ref, Ticket
from ._waiting import LONG_WAIT, SUSPICIOUS_WAIT, Wait, off_loop
from ._workers import dispatch

# A call is nested in a turn only if the turn is in its context and has its owner. The context alone
# would let in the threads and tasks that a job starts; the owner alone, the next request on a pool thread.
_context: ContextVar[tuple[Turn, ...]] = ContextVar("serialjobs", default=())

if sys.version_info >= (3, 12):
    _set_context = _context.set
else:

    def _set_context(turns: tuple[Turn, ...]) -> None:
        # Python 3.11 can run a finaliser inside `set`, and crashes if that frees the variables being copied.
        variables = copy_context()
        _context.set(turns)
        del variables


_this_thread = threading.local()


def pinned_turns() -> set[Turn]:
    """The turns that cannot go on while the calling thread is blocked."""
    try:
        turns: set[Turn] = _this_thread.turns
    except AttributeError:
        turns = vars(_this_thread).setdefault("turns", set())
    return turns


class Turn:
    """One call. Whoever makes one calls `leave`, and once more if that is interrupted."""

    __slots__ = (  # noqa: RUF023
        "backend", "keys", "function", "timeout", "max_waiting", "tickets", "owner", "thread", "neighbours",
        "outer", "on_loop", "is_block", "scope", "safety_net", "wait", "running", "over", "lost",
    )  # fmt: skip

    def __init__(
        self, keys: Sequence[Key], function: bytes, timeout: float | None, max_waiting: int | None
    ) -> None:
        self.backend = current_backend()
        self.keys = keys
        self.function = function
        self.timeout = timeout
        self.max_waiting = max_waiting
        self.tickets: list[Ticket] = []
        self.owner: object = None
        self.thread: threading.Thread | None = None
        self.neighbours: set[Turn] | None = None  # the turns of the thread that entered it
        self.outer: tuple[Turn, ...] = ()
        self.on_loop = False
        self.is_block = False  # unlike a call, a block can be left open while its thread does other things
        self.scope: tuple[FrameType, ...] = ()  # if any, only calls beneath one of these are inside it
        self.safety_net: object = None
        self.wait: Wait | None = None
        self.running = False
        self.over = False
        self.lost: str | None = None

    def take(self) -> None:
        self.enter()
        while wait := self.proceed():
            wait.block()

    async def take_async(self) -> None:
        self.on_loop = True
        self.enter()
        while wait := self.proceed():
            await wait.suspend(self.leave)

    def pin(self) -> set[Turn]:
        """Note that this turn cannot go on without the calling thread. Returns the set that says so."""
        self.thread = threading.current_thread()
        self.neighbours = pinned = pinned_turns()
        pinned.add(self)
        return pinned

    def enter(self) -> None:
        """Make this the caller's turn."""
        self.pin()
        self.owner = identify(self.thread)
        if outer := _context.get():
            self.outer = outer = tuple([turn for turn in outer if not turn.over])
        _set_context((*outer, self) if outer else (self,))

    def proceed(self) -> Wait | None:
        """Join the remaining keys in order. Stop at the first that is not free, and return its wait."""
        tickets, backend = self.tickets, self.backend
        debug = log.isEnabledFor(DEBUG)
        for key in self.keys[len(tickets) :] if tickets else self.keys:
            if self.outer and self._nest(key):
                continue
            thread = self.thread or threading.current_thread()
            ticket = Ticket(backend, key, self.function, thread.name, self.max_waiting, self.on_loop)
            ticket.users.append(self)
            if tickets:
                ticket.earlier = self._joined()
            tickets.append(ticket)
            pause = backend.advance(ticket)
            if debug:
                log.debug("job %d (%s) joined %s", ticket.id, self.function.decode(), name_key(ticket))
            if pause is not None:
                return self._wait_for(ticket)
        self.running = True
        if debug:
            self._log("started")
        return None

    def _joined(self) -> Sequence[Ticket]:
        """The tickets that are this call's own, not those of a call that it is nested in."""
        last = next((ticket for ticket in reversed(self.tickets) if ticket.users[0] is self), None)
        return (*last.earlier, last) if last else ()

    def encloses(self, owner: object) -> bool:
        """Whether the caller, who has this turn in its context, is inside it."""
        return self.owner is owner and (
            not self.scope or any(frame in self.scope for frame in stack(sys._getframe(1)))
        )

    def _nest(self, key: Key) -> bool:
        """Share the caller's ticket for this key, if it has one."""
        for turn in self.outer:
            if turn.backend is not self.backend or not turn.encloses(self.owner):
                continue
            for ticket in turn.tickets:
                if ticket.key.digest != key.digest:
                    continue
                # Only a signal handler or a finaliser can find its own thread leaving or waiting.
                if ticket.leaving or not ticket.users:
                    self.backend.leave(ticket)
                elif ticket.started_at is None and self.backend.advance(ticket) is not None:
                    raise DeadlockError(
                        f"deadlock: this call for {name_key(ticket)} interrupts its own thread's wait for "
                        "that key, and would queue behind it; use submit() in a signal handler or finaliser"
                    )
                else:
                    self.tickets.append(ticket)
                    ticket.users.append(self)
                    if ticket.wake:
                        ticket.wake()
                    return True
        return False

    def _wait_for(self, ticket: Ticket) -> Wait:
        began = self.wait.began if self.wait else time.monotonic()
        if self.owner is None:
            # Submitted, so no thread waits. Its earlier keys do, and so will a wrapper, at the exit.
            holders: Sequence[Ref] = (
                *[earlier.ref() for earlier in ticket.earlier],
                *[wrapper for wrapper in wrappers() if wrapper.digest == ticket.key.digest],
            )
        else:
            holders = stuck_while_waiting(self.backend, self.on_loop, ticket)
        inherited = any(held.key.digest == ticket.key.digest for turn in self.outer for held in turn.tickets)
        warn_after = SUSPICIOUS_WAIT if inherited else LONG_WAIT
        self.wait = Wait(ticket, began, self.timeout, holders, warn_after)
        return self.wait

    def leave(self) -> None:
        if self.over:
            return
        backend = self.backend
        if backend.pid == os.getpid():
            if self.wait:
                self.wait.close()
            for ticket in reversed(self.tickets):
                users = ticket.users
                if self in users:
                    users.remove(self)
                if not users:
                    ticket.leaving = True
                    backend.leave(ticket)
                if ticket.lost:
                    self.lost = ticket.lost
        if self.neighbours:
            self.neighbours.discard(self)
        self.over = True
        self.owner = self.safety_net = None
        if (context := _context.get()) and context[-1] is self:
            _set_context(self.outer)
        self.outer = self.scope = ()  # a task that this call started keeps the turn in its context
        if self.running and log.isEnabledFor(DEBUG):
            self._log("finished")

    async def leave_async(self) -> None:
        if self.backend.remote:
            await off_loop(self.leave)
        else:
            self.leave()

    def leave_soon(self) -> None:
        """Leave without keeping the loop, for a task that can no longer await."""
        if self.backend.remote and not self.over:
            self.owner = self.safety_net = None  # nothing may nest in it, or leave it on the loop
            dispatch(self.leave)
        else:
            self.leave()

    def raise_if_lost(self) -> None:
        if self.lost:
            raise TurnLost(self.lost)

    def _log(self, event: str) -> None:
        for ticket in self.tickets:
            log.debug("job %d (%s) %s on %s", ticket.id, self.function.decode(), event, name_key(ticket))


def innermost() -> Turn | None:
    """The turn that the caller is running."""
    owner = identify(threading.current_thread())
    for turn in reversed(_context.get()):
        if turn.encloses(owner) and turn.running and turn.backend.pid == os.getpid():
            return turn
    return None


def stuck_while_waiting(backend: Backend, on_loop: bool, own: Ticket | None = None) -> list[Ref]:
    """The places that cannot be given up for as long as the caller waits: the first one of each key."""
    thread = threading.current_thread()
    owner = identify(thread)
    context = _context.get()
    if sys.is_finalizing():  # every other thread is frozen for good
        tickets = list(backend.tickets)
    else:
        if on_loop:  # its own, and those of the plain calls that are running its loop
            turns = [turn for turn in context if turn.encloses(owner) or turn.encloses(thread)]
        else:  # everything on this thread, other tasks included, but for an earlier request's open block
            turns = [
                turn
                for turn in pinned_turns().copy()
                if turn.thread is thread
                and (
                    not turn.is_block or turn.owner is not owner or (turn in context and turn.encloses(owner))
                )
            ]
        tickets = [ticket for turn in turns for ticket in turn.tickets]
    first: dict[object, Ref] = {}
    for ticket in sorted(tickets, key=lambda ticket: ticket.id):
        if ticket is not own and ticket.backend is backend and ticket.id and not ticket.target:
            first.setdefault(ticket.key.digest, ticket.ref())
    return [*first.values(), *wrappers()]
