"""Real processes on the real queue, beside a model made of lists."""

import os
import threading
from dataclasses import dataclass, field
from queue import SimpleQueue

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import internals
from support.puppets import Puppet, promptly

from serialjobs import SerialJobsError, active_jobs, serialized

pytestmark = pytest.mark.linux

KEYS = "abc"
PROCESSES = 3
keys = st.sets(st.sampled_from(KEYS), min_size=1).map(sorted)
picks = st.integers(0, 20)


class Caller(threading.Thread):
    """In a puppet: a thread that enters blocks, one inside the other, and leaves them on request."""

    everyone = {}  # noqa: RUF012

    def __init__(self, name):
        super().__init__(name=name, daemon=True)
        self.requests, self.outcomes = SimpleQueue(), []
        self.start()

    def run(self):
        while request := self.requests.get():
            try:
                with serialized(*request[0], **request[1]):
                    self.outcomes.append("entered")
                    self.run()
                self.outcomes.append("left")
            except SerialJobsError as error:
                self.outcomes.append(type(error).__name__)


def request(name, *block):
    if name not in Caller.everyone:
        Caller.everyone[name] = Caller(name)
    Caller.everyone[name].requests.put(block)


def outcomes():
    return {name: list(caller.outcomes) for name, caller in Caller.everyone.items()}


@dataclass(eq=False)
class Expected:
    """What a caller should be doing."""

    name: str
    process: int
    blocks: list = field(default_factory=list)  # for each open block, the keys that it added
    missing: list | None = None  # while it enters: the keys still to get, the first of which it waits for
    outcomes: list = field(default_factory=list)


class Queues(RuleBasedStateMachine):
    seen = set()  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.puppets = [None] * PROCESSES
        self.callers = []
        self.queues = {key: [] for key in KEYS}
        self.count = 0

    def puppet(self, number):
        if not self.puppets[number]:
            self.puppets[number] = Puppet()
            self.puppets[number].call(internals.never_look_unwoken)
        return self.puppets[number]

    # The model

    def proceed(self, caller, timeout=None, max_waiting=None):
        while caller.missing:
            queue = self.queues[caller.missing[0]]
            if caller not in queue:
                if max_waiting is not None and len(queue) > max_waiting:
                    return self.give_up(caller, "QueueFull")
                queue.append(caller)
                caller.blocks[-1].append(caller.missing[0])
            if queue[0] is not caller:
                if timeout is not None:
                    self.give_up(caller, "WaitTimeout")
                elif self.depends(caller, caller):
                    self.give_up(caller, "DeadlockError")
                return None
            caller.missing.pop(0)
        caller.missing = None
        caller.outcomes.append("entered")

    def depends(self, waiter, caller):
        queue = self.queues[waiter.missing[0]] if waiter.missing else [waiter]
        return any(one is caller or self.depends(one, caller) for one in queue[: queue.index(waiter)])

    def give_up(self, caller, outcome):
        self.seen.add(outcome)
        caller.outcomes.append(outcome)
        caller.missing = None
        for key in caller.blocks.pop():
            self.queues[key].remove(caller)
        self.hand_on()

    def hand_on(self):
        for caller in self.callers:
            if caller.missing and self.queues[caller.missing[0]][0] is caller:
                self.proceed(caller)

    def would_race(self, *leaving):
        """Two callers that wake together and go on to further keys reach those in either order."""
        freed = {key for key, queue in self.queues.items() if queue and queue[0] in leaving}
        woken = [c for c in self.callers if c.missing and c.missing[0] in freed and c not in leaving]
        return len(woken) > 1 and any(caller.missing[1:] for caller in woken)

    # The steps

    def enter(self, caller, keys, **limits):
        caller.missing = [key for key in keys if caller not in self.queues[key]]
        caller.blocks.append([])
        self.puppet(caller.process).call(request, caller.name, keys, limits)
        self.proceed(caller, **limits)

    def newcomer(self, process):
        self.count += 1
        self.callers.append(Expected(f"caller {self.count}", process))
        return self.callers[-1]

    def running(self):
        return [caller for caller in self.callers if caller.blocks and not caller.missing]

    def waiting(self):
        return [caller for caller in self.callers if caller.missing]

    @rule(process=st.integers(0, PROCESSES - 1), keys=keys)
    def join(self, process, keys):
        self.enter(self.newcomer(process), keys)

    @rule(process=st.integers(0, PROCESSES - 1), keys=keys, timeout=st.sampled_from([0, 0.001]))
    def join_with_a_timeout(self, process, keys, timeout):
        self.enter(self.newcomer(process), keys, timeout=timeout)

    @rule(process=st.integers(0, PROCESSES - 1), key=st.sampled_from(KEYS), most=st.integers(0, 2))
    def join_unless_too_many_wait(self, process, key, most):
        self.enter(self.newcomer(process), [key], max_waiting=most)

    @precondition(running)
    @rule(pick=picks, keys=keys)
    def nest(self, pick, keys):
        self.enter(choose(self.running(), pick), keys)

    @precondition(running)
    @rule(pick=picks)
    def finish(self, pick):
        caller = choose(self.running(), pick)
        if not self.would_race(caller):
            self.puppet(caller.process).call(request, caller.name)
            self.give_up(caller, "left")

    @precondition(waiting)
    @rule(pick=picks)
    def cancel(self, pick):
        caller = choose(self.waiting(), pick)
        if not self.would_race(caller):
            [job] = [job for job in active_jobs(caller.missing[0]) if job.thread == caller.name]
            assert job.cancel()
            self.give_up(caller, "JobCancelled")

    @precondition(lambda self: self.callers)
    @rule(pick=picks)
    def die(self, pick):
        process = choose(self.callers, pick).process
        dead = [caller for caller in self.callers if caller.process == process]
        if not self.would_race(*dead):
            self.puppets[process].kill()
            self.puppets[process] = None
            for queue in (self.callers, *self.queues.values()):
                queue[:] = [caller for caller in queue if caller not in dead]
            self.hand_on()

    @invariant()
    def reality_agrees(self):
        queues = {
            key: [(caller.name, "waiting" if place else "running") for place, caller in enumerate(queue)]
            for key, queue in self.queues.items()
        }
        expected = queues, {caller.name: caller.outcomes for caller in self.callers}
        real = []

        def agrees():
            jobs = active_jobs()
            real[:] = {key: [(job.thread, job.state) for job in jobs if job.key == key] for key in KEYS}, {}
            for puppet in filter(None, self.puppets):
                real[1].update(puppet.call(outcomes))
            return tuple(real) == expected

        try:
            promptly(agrees, "the queues to match the model")
        except AssertionError:
            assert tuple(real) == expected
        # A waiter is listed a moment before it says what it holds, and the later of two sees a deadlock.
        for puppet in filter(None, self.puppets):
            puppet.settle()

    def teardown(self):
        for puppet in filter(None, self.puppets):
            puppet.kill()


def choose(callers, pick):
    return callers[pick % len(callers)]


def test_the_queues_behave_as_the_model_does():
    options = settings(
        max_examples=int(os.environ.get("EXAMPLES", 25)),
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        phases=["generate"],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Queues, settings=options)
    assert Queues.seen == {"left", "WaitTimeout", "QueueFull", "JobCancelled", "DeadlockError"}
