"""Promise 8: the function stays itself, and no body runs unguarded."""

import asyncio
import contextlib
import functools
import inspect
import math
import pickle
from pathlib import Path

import pytest
from support.waiting import listed

import serialjobs
from serialjobs import active_jobs, current_job, serialized, submit


@serialized("k")
def double(number: int, *, times: int = 2) -> int:
    """Twice."""
    return number * times


def test_it_keeps_its_name_signature_and_result():
    assert (double.__name__, double.__doc__, double(4)) == ("double", "Twice.", 8)
    assert inspect.signature(double) == inspect.signature(double.__wrapped__)
    assert pickle.loads(pickle.dumps(double)) is double


def test_an_async_function_stays_async():
    @serialized("k")
    async def fetch():
        return current_job().key

    assert inspect.iscoroutinefunction(fetch)
    assert asyncio.run(fetch()) == "k"


@pytest.mark.parametrize("error", [ValueError("no"), KeyboardInterrupt(), SystemExit(3), StopIteration()])
def test_an_exception_passes_through_and_frees_the_place(error):
    @serialized("k")
    def fail():
        raise error

    with pytest.raises(type(error)) as caught:
        fail()
    assert caught.value is error
    assert active_jobs() == []


def test_methods_of_every_kind():
    class Shop:
        name = "north"

        @serialized("{self.name}")
        def method(self):
            return current_job().key

        @serialized("{cls.name}")
        @classmethod
        def above(cls):
            return current_job().key

        @classmethod
        @serialized("{cls.name}")
        def below(cls):
            return current_job().key

        @serialized("{name}")
        @staticmethod
        def static(name):
            return current_job().key

        @serialized
        @classmethod
        def bare(cls):
            return current_job().key

        @property
        @serialized("{self.name}")
        def attribute(self):
            return current_job().key

    shop = Shop()
    assert {shop.method(), Shop.above(), shop.below(), shop.static("north"), shop.attribute} == {"north"}
    assert Shop.bare().endswith("Shop.bare")
    assert [submit(method).result() for method in (shop.method, Shop.above)] == ["north"] * 2


def test_partials_and_callable_objects():
    class Task:
        def __call__(self, number):
            return current_job().key

    assert serialized("n:{number}")(Task())(1) == "n:1"
    assert serialized("n:{number}")(functools.partial(Task(), number=2))() == "n:2"


def test_cloudpickle_carries_a_guarded_function_from_main(programs, tmp_path):
    programs.script(
        """
        import cloudpickle
        @serialized("stock:{name}", key=lambda name: "a")
        def restock(name):
            say(current_job().key)
        restock("warm")
        open(sys.argv[1], "wb").write(cloudpickle.dumps(restock))
        """,
        tmp_path / "pickle",
    ).finish()
    with serialized("stock:north"):
        other = programs.script(
            "import pickle; pickle.load(open(sys.argv[1], 'rb'))('north')", tmp_path / "pickle"
        )
        listed("stock:north", 2)
    assert other.finish() == ["stock:north"]


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize("function", [generator, async_generator, functools.partial(generator)])
def test_a_generator_function_is_refused_at_decoration(function):
    with pytest.raises(TypeError, match="with serialized"):
        serialized("k")(function)


def test_a_result_that_would_run_after_the_turn_is_refused():
    async def body():
        pytest.fail("ran")

    with pytest.raises(TypeError, match="async with"):
        serialized("k")(lambda: body())()
    with pytest.raises(TypeError, match="with serialized"):
        serialized("k")(contextlib.contextmanager(generator))()
    assert isinstance(submit(serialized("k")(lambda: body())).exception(), TypeError)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "cause"),
    [
        ([""], {}, ValueError, "empty"),
        ([], {"key": ""}, ValueError, "empty"),
        ([None], {}, TypeError, "must be text"),
        ([["a", "b"]], {}, TypeError, "must be text"),
        ([lambda doc: "k"], {}, TypeError, "key="),
        (["k", double], {}, TypeError, "key="),
        ([double], {"timeout": 1}, TypeError, "key="),
        ([dict], {}, TypeError, "a function or a method"),
        (["k"], {"timeout": -1}, ValueError, "timeout"),
        (["k"], {"timeout": math.nan}, ValueError, "timeout"),
        (["k"], {"timeout": "30"}, TypeError, "timeout"),
        (["k"], {"max_waiting": -1}, ValueError, "max_waiting"),
        (["k"], {"max_waiting": 1.5}, TypeError, "max_waiting"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, options, error, cause):
    with pytest.raises(error, match=cause):
        serialized(*arguments, **options)


@pytest.mark.parametrize(
    "name", ["WaitTimeout", "QueueFull", "JobCancelled", "DeadlockError", "SetupError", "TurnLost"]
)
def test_errors_pickle(name):
    error = pickle.loads(pickle.dumps(getattr(serialjobs, name)("why")))
    assert (type(error).__name__, str(error)) == (name, "why")
    assert isinstance(error, serialjobs.SerialJobsError)
    assert isinstance(error, TimeoutError) == (name == "WaitTimeout")


@pytest.mark.linux
def test_a_type_checker_sees_the_functions_own_types(tmp_path):
    mypy = pytest.importorskip("mypy.api", reason="needs the lint extra")
    samples = Path(__file__).with_name("typing_samples.py")
    report, _, status = mypy.run(["--strict", "--cache-dir", str(tmp_path), str(samples)])
    assert status == 0, report
