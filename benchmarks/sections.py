"""Every row of the report, with its target. Each section is a generator of rows."""

from itertools import pairwise

from . import calls, commands, contention, interfaces, load
from .actors import isolated, workspace
from .handoffs import handoffs
from .locks import ASYNC_PEER, EVERYONE, FLOCK, OURS, OURS_ASYNC, PSYCOPG, TIMEOUT
from .rows import LEVEL, Row, Target, lower, within
from .timing import interleaved


def uncontended(effort):
    figures = isolated(calls.same_key, EVERYONE, effort)
    yield Row.among("Call, nobody else around", "µs", figures, LEVEL)
    yield Row("The same, further goal", "µs", figures[OURS], {"locket": figures["locket"]}, lower(2))
    yield Row("The same, beside filelock", "µs", figures[OURS], {"filelock": figures["filelock"]}, lower(5))
    yield Row.among("Call, a new key each time", "µs", isolated(calls.new_keys, EVERYONE, effort), LEVEL)
    figures = isolated(calls.beside_busy_thread, EVERYONE, effort)
    yield Row.among("Call, beside a CPU-bound thread", "µs", figures)


def handoff(effort):
    for case, timeout, threads, kill, target in (
        ("Hand-off between processes, with a timeout", TIMEOUT, False, False, lower(20)),
        ("Hand-off between processes, no timeout", None, False, False, within(1.5)),
        ("Hand-off between threads, with a timeout", TIMEOUT, True, False, lower(3)),
        ("SIGKILL to the next start, with a timeout", TIMEOUT, False, True, lower(10)),
    ):
        yield Row.among(case, "ms", _handoffs(EVERYONE, timeout, effort, threads, kill), target)
    yield Row.among(
        "SIGKILL, beside the kernel's floor", "ms", _handoffs((OURS, FLOCK), None, effort, kill=True)
    )


def _handoffs(names, timeout, effort, threads=False, kill=False, url=None):
    if threads:  # they would bring every library into this process
        return isolated(handoffs, names, timeout, effort, threads)
    with workspace(url):
        return handoffs(names, timeout, effort, kill=kill)


def contended(effort):
    for manner, timeout, target in (("with a timeout", TIMEOUT, lower(50)), ("no timeout", None, LEVEL)):
        with workspace():
            figures = contention.eight_looping(EVERYONE, contention.longest_wait, effort, timeout)
        yield Row.among(f"Longest wait among 8 processes, {manner}", "ms", figures, target)
    with workspace():
        figures = contention.cpu_while_waiting(EVERYONE, 20, effort)
    yield Row.among(f"CPU of 20 waiting processes in {effort.window} s", "ms", figures, lower(20))


def busy(effort):
    for work in (contention.sleeping, contention.computing):
        with workspace():
            figures = contention.eight_looping((OURS, FLOCK), contention.busy_share, effort, work=work)
        case = f"Key busy, 8 processes, jobs {work.__name__} for 1 ms"
        yield Row.among(case, "%", figures, Target("90% of it", least=0.9))


def interface(effort):
    figures = isolated(interfaces.measure, effort)
    for case, name, target in (
        ("Fixed key, with a timeout", "timeout", None),
        ("Template", "template", within(1.5)),
        ("Template, 5,000 values in turn", "values", within(1.5)),
        ("Template, an attribute of a keyword argument", "attribute", within(1.5)),
        ("Key function", "function", None),
        ("Two keys", "several", None),
        ("`with`", "with", within(1.5)),
        ("Async function", "async", within(1.5)),
        ("`async with`", "async with", within(1.5)),
        ("Nested, the same key", "nested", None),
        ("Nested, another key", "inner", None),
        ("`current_job`", "current_job", None),
        ("`active_jobs`, one job", "active_jobs", None),
        ("`report`", "report", None),
    ):
        yield Row(case, "µs", figures[name], {"fixed key": figures["fixed"]}, target)
    executor = {"filelock in ThreadPoolExecutor(1)": figures["executor"]}
    yield Row("`submit` to result", "µs", figures["submit"], executor, lower(2))
    yield Row("Async function", "µs", figures["async"], {ASYNC_PEER: figures[ASYNC_PEER]}, lower(5))
    figures = _handoffs((OURS_ASYNC, ASYNC_PEER), TIMEOUT, effort)
    figures[OURS] = figures.pop(OURS_ASYNC)
    yield Row.among("Async hand-off between processes", "ms", figures, lower(5))


def startup(effort):
    yield Row.among("Import and first call", "ms", isolated(commands.first_calls, effort), LEVEL)
    figures = isolated(commands.start_ups, effort)
    bare = {"`python -c pass`": figures.pop("python")}
    for command, figure in figures.items():
        yield Row(f"`serialjobs {command}`", "ms", figure, bare)
    figures = isolated(commands.listings, (1000, 10_000), effort)
    for command in ("list", "list --json"):
        fewer = {"1,000 jobs": figures[command, 1000]}
        yield Row(f"`serialjobs {command}`, 10,000 jobs", "ms", figures[command, 10_000], fewer, within(10))


def _by_size(measure, sizes, effort):
    return interleaved(lambda size: isolated(measure, size, effort), sizes, effort.long_rounds)


def _growth(case, sizes, figures, steps=None):
    """A row for each step from a size to a larger one. `sizes` says what is counted."""
    for small, large in steps or pairwise(figures):
        smaller = {f"{sizes}: {small:,}": figures[small]}
        yield Row(f"{case}, {sizes}: {large:,}", "µs", figures[large], smaller, within(1.5))


def _tenfold(largest):
    return [10**power for power in range(len(str(largest)))]


def submitted(effort):
    most = effort.most_jobs
    figures = _by_size(load.one_key, _tenfold(most), effort)
    steps = dict.fromkeys([*pairwise(figures), (1000, most)])
    yield from _growth("Cost per job on one key", "jobs", figures, steps)
    yield from _growth(
        "Cost per job with a key each", "jobs", _by_size(load.a_key_each, (1000, 10_000), effort)
    )
    size = isolated(load.bytes_per_waiting_job, most)
    yield Row(f"Memory per waiting job, of {most:,}", "KB", size, {"the limit": 4096}, LEVEL)


def scaling(effort):
    yield from _growth(
        "Call on a free key", "keys held", _by_size(load.beside_active_keys, _tenfold(10_000), effort)
    )
    with workspace():
        figures = contention.looping([(OURS, count) for count in (2, 20, 200)], contention.mean_gap, effort)
    yield from _growth("Time between jobs", "processes", {count: gap for (_, count), gap in figures.items()})


def postgres(effort, url):
    names = (OURS, PSYCOPG)
    yield Row.among(
        "Call, nobody else around", "µs", isolated(calls.same_key, names, effort, url=url), within(2)
    )
    yield Row.among("Hand-off between processes", "ms", _handoffs(names, None, effort, url=url), within(2))


SECTIONS = {
    "calls": uncontended,
    "handoffs": handoff,
    "contention": contended,
    "busy": busy,
    "interfaces": interface,
    "commands": startup,
    "submit": submitted,
    "scaling": scaling,
    "postgres": postgres,
}
