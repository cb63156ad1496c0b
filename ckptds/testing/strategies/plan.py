"""A pipeline in the making: its code and its model, side by side, with what decides which operators may follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from hypothesis import strategies as st

T = TypeVar("T")

WORKERS, PREFETCH = "<workers>", "<prefetch>"
"""Places in a plan's code at which a `Running` may put workers or a prefetch."""
SEEDED, INLINE = "<seeded or inline>", "<inline>"
"""The place in a map with a seed, if it may be given processes and if not. Nothing after it may run on a thread."""


def num(x: Any) -> int:
    """Any element as a small int. The functions in a pipeline are written with it, so that they take any element."""
    if isinstance(x, int | np.integer):
        return int(x) % 1009
    if isinstance(x, str):
        x = x.encode()
    total = 0
    for item in () if x is None else [x[key] for key in sorted(x)] if isinstance(x, dict) else x:
        total = (31 * total + num(item)) % 1009
    return total


class Env(NamedTuple):
    """Where a model is asked for its elements."""

    epoch: tuple[int, ...] = (0,)
    """The iterator's epoch, then the pass of each enclosing `repeat`."""
    place: tuple[Any, ...] = ()
    """For each enclosing inner dataset or part: its owner's `maps` and `shards`, and its number."""
    argument: int = 4
    """`num` of what the nearest enclosing inner dataset or part was made from."""
    number: int | None = None
    """The epoch that `by_epoch` is told, where that is not the iterator's."""

    @property
    def epoch_number(self) -> int:
        return self.epoch[0] if self.number is None else self.number

    def inside(self, place: tuple[Any, ...], argument: int) -> Env:
        return self._replace(place=(*self.place, place), argument=argument)


Model: TypeAlias = Callable[[Env], Iterable[Any]]
Form: TypeAlias = Literal["int", "fixed", "batch", "doc", "rows", "window", "other"]
"""An integer; a structure of leaves of fixed shapes; a 1-D array that is not empty; one that may be; a batch of "fixed"
elements; a dataset, which models give as a list; anything else."""


@dataclasses.dataclass(frozen=True)
class Plan:
    code: str
    model: Model
    form: Form = "int"
    endless: bool = False
    indexable: bool = False
    varies: bool = False
    """Its elements may depend on the `Env`."""
    steady: bool = True
    """Its length does not."""
    maps: int = 0
    """How many `random_map`s and seeded maps lie upstream."""
    shards: tuple[tuple[int, int], ...] = ()
    """The count and the index of each shard upstream. For a split the count is negative."""

    def then(self, call: str, change: Callable[[Iterator[Any], Env], Iterable[Any]], **facts: Any) -> Plan:
        """This plan with one more operator, which keeps random access only if `facts` say so."""
        return dataclasses.replace(
            self,
            code=f"{self.code}{PREFETCH}.{call}",
            model=lambda env: change(iter(self.model(env)), env),
            indexable=facts.pop("indexable", False),
            **facts,
        )

    def mapped(self, text: str, function: Callable[[Any], Any], form: Form) -> Plan:
        call = f"map({text}{WORKERS})"
        return self.then(call, lambda xs, _: (function(x) for x in xs), form=form, indexable=self.indexable)

    @property
    def steady_by_value(self) -> bool:
        """Whether an operator whose length depends on the elements' values is steady after this one."""
        return self.steady and not self.varies


def joined(code: str, model: Model, plans: Sequence[Plan], **facts: Any) -> Plan:
    """The plan of an operator with several inputs."""
    inherited: dict[str, Any] = {
        "form": plans[0].form if {plan.form for plan in plans} in ({"int"}, {"doc"}, {"batch"}) else "other",
        "varies": any(plan.varies for plan in plans),
        "steady": all(plan.steady for plan in plans),
        "maps": max(plan.maps for plan in plans),
        "shards": tuple(sorted({shard for plan in plans for shard in plan.shards})),
    }
    return Plan(code, model, **inherited | facts)


class Maker:
    """Draws the choices for one pipeline, and collects the code that writes its files."""

    def __init__(self, draw: st.DrawFn, grow: Callable[[Maker, Plan | None, int], Plan]) -> None:
        self.draw = draw
        self._grow = grow
        self.setup: list[str] = []
        self.files = 0
        self.depth = 0
        """How many inputs or inner datasets enclose what is being drawn."""
        self.is_inner = False
        self.may_seed = True

    def int(self, low: int, high: int) -> int:
        return self.draw(st.integers(low, high))

    def flag(self) -> bool:
        return self.draw(st.booleans())

    def one_of(self, *options: T) -> T:
        return self.draw(st.sampled_from(options))

    def init(self) -> str:
        """Now and then, an `init` argument."""
        return ", init=lambda: num(0)" * (self.int(0, 4) == 4)

    def file(self, suffix: str) -> str:
        """The code for the path of a new file."""
        self.files += 1
        return f'folder / "{self.files:02}{suffix}"'

    def branch(self, start: Plan | None = None) -> Plan:
        """Another short pipeline: an input of its own or, from `start`, an inner dataset."""
        before = self.depth, self.is_inner
        self.depth, self.is_inner = self.depth + 1, self.is_inner or start is not None
        try:
            return self._grow(self, start, 2)
        finally:
            self.depth, self.is_inner = before
