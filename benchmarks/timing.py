"""Clocks, rounds and medians."""

from dataclasses import dataclass
from statistics import median
from time import monotonic as now  # one clock for all processes


@dataclass(frozen=True)
class Effort:
    rounds: int  # of a case that takes milliseconds
    long_rounds: int  # of one that takes seconds
    burst: float  # seconds of calls in a round
    window: float  # seconds for which processes contend or wait
    most_jobs: int


FULL = Effort(rounds=15, long_rounds=3, burst=0.04, window=2, most_jobs=100_000)
QUICK = Effort(rounds=3, long_rounds=1, burst=0.02, window=0.5, most_jobs=10_000)


def nothing():
    pass


def interleaved(measure, cases, rounds):
    """The median of `measure(case)` for each case, or None if it ever gave None.

    Every round measures every case, starting one further on, so a drift in the machine touches all alike.
    """
    cases = list(cases)
    samples = {case: [] for case in cases}
    for number in range(rounds):
        first = number % len(cases)
        for case in cases[first:] + cases[:first]:
            samples[case].append(measure(case))
    return {case: None if None in values else median(values) for case, values in samples.items()}


def repeated(call):
    """A batch: a function that makes so many calls."""

    def batch(count):
        for _ in range(count):
            call()

    return batch


def cost(batch, seconds):
    """The time for one call, from ever larger batches that together take at least this long."""
    batch(1)
    calls, began = 0, now()
    while (spent := now() - began) < seconds:
        count = calls // 2 + 1
        batch(count)
        calls += count
    return spent / calls


def costs(batches, effort):
    return interleaved(lambda name: cost(batches[name], effort.burst), batches, effort.rounds)
