"""Finds the cycle that a wait would close.

A caller that waits while it has places of its own announces one edge for each: "this holder cannot end
before that target". A job, in turn, cannot end before the jobs ahead of it. A wait closes a cycle if
those two rules lead from its target back to one of its own places.
"""

from collections.abc import Callable, Iterable, Sequence

from ._errors import DeadlockError
from ._messages import name_job
from ._model import Digest, Record, Ref

Edge = tuple[Ref, Ref]  # holder, target


def check(
    holders: Sequence[Ref],
    target: Ref,
    edges_of: Callable[[Digest], Iterable[Edge]],
    delays: Callable[[Ref, Ref], bool],
    read: Callable[[Ref], Record],
) -> None:
    """Raise DeadlockError if need be. `delays(a, b)`: both are alive, and a is b or is ahead of it."""
    own: dict[Digest, list[Ref]] = {}
    for holder in holders:
        own.setdefault(holder.digest, []).append(holder)
    came_from: dict[Ref, Edge | None] = {target: None}  # the holder that awaits it, and the job behind that
    pending = [target]
    while pending:
        job = pending.pop()
        for holder in own.get(job.digest, ()):
            if delays(holder, job):
                cycle = [holder]
                while step := came_from[job]:
                    holder, job = step
                    cycle.insert(0, holder)
                raise _error([read(ref) for ref in cycle])
        for holder, awaited in edges_of(job.digest):
            if awaited not in came_from and delays(holder, job):
                came_from[awaited] = (holder, job)
                pending.append(awaited)


def _error(cycle: list[Record]) -> DeadlockError:
    steps = ", which waits for ".join(f"{job.key!r}, behind {name_job(job)}" for job in cycle)
    return DeadlockError(
        f"deadlock: this caller would wait for {steps}, which cannot end while this caller waits, "
        "because it is the caller's own job or needs the caller's thread, event loop or command"
    )
