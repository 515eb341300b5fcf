"""Many processes on one key: how long they wait, how busy they keep it, and what their waiting costs."""

import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from statistics import mean, median

from .actors import crowd
from .handoffs import contender
from .locks import TIMEOUT, guard
from .timing import interleaved, nothing, now

JOB = 0.001


def sleeping():
    time.sleep(JOB)


def computing():
    end = now() + JOB
    while now() < end:
        pass


def looper(pipe, name, key, timeout, work):
    """Calls again and again from one instant to another, and tells when each job asked, started and ended."""

    def body():
        started = now()
        work()
        return started, now()

    guard(name, nothing, key)()
    call = guard(name, body, key, timeout)
    pipe.send("ready")
    while True:
        begin, end = pipe.recv()
        time.sleep(max(0, begin - now()))
        jobs = []
        while (asked := now()) < end:
            jobs.append((*call(), asked))
        pipe.send(jobs)


def longest_wait(jobs):
    return max(started - asked for started, _, asked in jobs)


def busy_share(jobs):
    return sum(ended - started for started, ended, _ in jobs) / (jobs[-1][1] - jobs[0][0])


def mean_gap(jobs):
    return mean(_gaps(jobs))


def _gaps(jobs):
    return [started - ended for (_, ended, _), (started, _, _) in pairwise(jobs)]


def looping(cases, judge, effort, timeout=None, work=sleeping):
    """`judge` of the jobs in order of their start, for each case of (lock, number of processes)."""

    def measure(case):
        begin = now() + 0.05
        for actor in crowds[case]:
            actor.tell((begin, begin + effort.window))
        jobs = sorted(job for actor in crowds[case] for job in actor.hear())
        return judge(jobs) if min(_gaps(jobs)) >= 0 else None

    with ExitStack() as stack:
        crowds = {
            (name, count): stack.enter_context(crowd(count, looper, name, f"{name}-{count}", timeout, work))
            for name, count in cases
        }
        return interleaved(measure, cases, effort.long_rounds)


def eight_looping(names, judge, effort, timeout=None, work=sleeping):
    figures = looping([(name, 8) for name in names], judge, effort, timeout, work)
    return {name: figure for (name, _), figure in figures.items()}


@contextmanager
def _waiting(name, count):
    with crowd(1 + count, contender, name, TIMEOUT) as (holder, *waiters):
        holder.ask("hold")
        for waiter in waiters:
            waiter.ask("wait")
        yield waiters


def _cpu_time(actors):
    """By Linux's clock for each whole process, which counts nanoseconds where /proc counts ticks."""
    return sum(time.clock_gettime(~actor.process.pid << 3 | 2) for actor in actors)


def cpu_while_waiting(names, count, effort):
    """The waiters of all locks wait through the same windows."""
    with ExitStack() as stack:
        crowds = {name: stack.enter_context(_waiting(name, count)) for name in names}
        time.sleep(0.5)  # for the last to begin waiting
        readings = {name: [_cpu_time(crowds[name])] for name in names}
        for _ in range(effort.long_rounds):
            time.sleep(effort.window)
            for name in names:
                readings[name].append(_cpu_time(crowds[name]))
    return {name: median(after - before for before, after in pairwise(readings[name])) for name in names}
