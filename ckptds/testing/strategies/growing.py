"""The strategies for whole pipelines, which grow from a source one recipe at a time."""

from collections.abc import Callable
from itertools import islice

from hypothesis import strategies as st

from ckptds.common import checks
from ckptds.testing.strategies.combining import COMBINING, by_epoch, distributed, partitioned
from ckptds.testing.strategies.pipeline import Pipeline, Running
from ckptds.testing.strategies.plan import Env, Maker, Plan
from ckptds.testing.strategies.sources import IN_MEMORY, SOURCES
from ckptds.testing.strategies.unary import UNARY, as_values, in_int_batches, taken

_LONGEST = 60
"""A finite pipeline that grows past this many elements is cut short."""
_SHORTEST = 4
_STARTS: dict[str, Callable[[Maker], Plan]] = {**SOURCES, "partitioned": partitioned, "by_epoch": by_epoch}
_STEPS = UNARY | COMBINING
_FREQUENT = ("shuffle", "shuffle", "shuffle", "repeat", "repeat", "batch", "map", "random_map")
NAMES = (*_STARTS, *_STEPS, "distribute")


def _step(maker: Maker, plan: Plan, name: str) -> Plan:
    plan = _STEPS[name](maker, plan)
    too_long = not plan.endless and len(list(islice(plan.model(Env()), _LONGEST + 1))) > _LONGEST
    return taken(plan, _LONGEST) if too_long else plan


def _grow(maker: Maker, plan: Plan | None, most: int) -> Plan:
    nests = maker.depth < 2
    if plan is None:
        plan = _STARTS[maker.one_of("range", "range", *IN_MEMORY, *(_STARTS if nests else SOURCES))](maker)
    for _ in range(maker.int(0, most)):
        grown = _step(maker, plan, maker.one_of(*(_STEPS if nests else UNARY), *_FREQUENT))
        # Most operators shorten a stream, and one with next to no elements tests little.
        if len(list(islice(grown.model(Env()), _SHORTEST))) == _SHORTEST or maker.int(0, 4) == 4:
            plan = grown
    return plan


def pipelines(
    *, max_operators: int = 7, including: str | None = None, distributable: bool = False
) -> st.SearchStrategy[Pipeline]:
    """Pipelines over every source, reader and operator, each with a model of what it yields.

    Args:
        max_operators: How many operators a pipeline may have after its source.
        including: The name of a `Dataset` method or a reader that each must use.
        distributable: Each yields batches that `distribute` can share among any of its `world_sizes`.

    >>> from hypothesis import find
    >>> ".skip(" in find(pipelines(including="skip"), lambda pipeline: True).expression()
    True
    """
    checks.natural("pipelines: max_operators", max_operators)
    checks.optional(checks.one_of(*NAMES))("pipelines: including", including)
    if checks.flag("pipelines: distributable", distributable) and including == "distribute":
        raise ValueError("pipelines: a distributable pipeline stops short of distribute, so it cannot include it")
    return _pipelines(max_operators, including, distributable)


@st.composite
def _pipelines(draw: st.DrawFn, most: int, including: str | None, distributable: bool) -> Pipeline:
    maker = Maker(draw, _grow)
    maker.may_seed = including != "prefetch"
    if distributable and including in (None, "partitioned") and (including or maker.flag()):
        parts = maker.one_of(2, 4, 6)
        plan = partitioned(maker, parts)
        return Pipeline(plan, maker.setup, tuple(size for size in range(1, parts + 1) if parts % size == 0))
    plan = _grow(maker, _STARTS[including](maker) if including in _STARTS else None, most // 2)
    if most or including in _STEPS:
        plan = _step(maker, plan, including if including in _STEPS else maker.one_of(*_STEPS))
    plan = as_values(_grow(maker, plan, max(most - most // 2 - 1, 0)))
    if distributable:
        return Pipeline(in_int_batches(maker, plan, maker.one_of(6, 12), maker.flag()), maker.setup, (1, 2, 3, 6))
    if including == "distribute" or maker.int(0, 30) == 17:
        plan = distributed(maker, plan)
    return Pipeline(plan, maker.setup)


def runnings(*, processes: bool = False) -> st.SearchStrategy[Running]:
    """Ways to run a pipeline: worker counts, prefetch depths and their places.

    Args:
        processes: Give one stage worker processes. Otherwise all workers are threads.

    >>> from hypothesis import find
    >>> find(runnings(processes=True), lambda running: True).executor
    'process'
    """
    workers = st.integers(1, 2) if processes else st.none() | st.integers(1, 4)
    executor = st.just("process" if processes else "thread")
    return st.builds(Running, workers, executor, st.none() | st.integers(1, 8), st.integers(0, 255))
