"""Operators that take each element from one of several datasets."""

import math
import numbers
import operator
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from ckptds.core import cardinality, checks
from ckptds.core.cardinality import INFINITE, UNKNOWN
from ckptds.core.context import Context, Key
from ckptds.core.cursor import END, Cursor, Run, saved_or
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.randomness import derive, draws
from ckptds.core.stage import Nary, Stage, arg
from ckptds.ops.combining import NaryCursor

N = TypeVar("N", bound=Nary)

CHOICES = "choice_dataset"


def keyed(name: str, values: Any) -> dict[Key, Any]:
    """A list as a dict by position, or a dict in the order of its names, whatever order they were written in."""
    if isinstance(values, Mapping):
        if not all(type(key) is str for key in values):
            raise TypeError(f"{name} must be named by strings, but got the names {reprlib.repr(list(values))}")
        return {key: values[key] for key in sorted(values)}
    if not isinstance(values, list | tuple | np.ndarray):
        raise TypeError(f"{name} must be a list or a dict, but got {reprlib.repr(values)}")
    return dict(enumerate(values))


def _weights(name: str, weights: Any) -> dict[Key, float]:
    if not isinstance(weights, dict) or not all(isinstance(weight, numbers.Real) for weight in weights.values()):
        raise TypeError(f"{name} must be numbers, but got {reprlib.repr(weights)}")
    if not all(0 <= weight <= 1e300 for weight in weights.values()) or not any(weights.values()):
        raise ValueError(f"{name} must be finite, not negative and not all 0, but got {reprlib.repr(weights)}")
    return {key: float(weight) for key, weight in weights.items()}


class _ChoosingCursor(NaryCursor[N]):
    def open_inputs(self, states: Sequence[tuple[Key, Snapshot]]) -> None:
        super().open_inputs(states)
        self.listed: dict[Key, Snapshot] = {}
        self.moved: set[Key] = set()
        """The inputs whose part of the snapshot, in `listed`, is out of date."""

    def snapshot(self) -> Snapshot:
        listed, cursors = self.listed, self.cursors
        if len(listed) < len(cursors):
            listed = self.listed = {key: (key, cursor.snapshot()) for key, cursor in cursors.items()}
        for key in self.moved:
            listed[key] = key, cursors[key].snapshot()
        self.moved.clear()
        return tuple(listed.values())

    def choose(self) -> Key:
        """The input to try next, or None at the end."""
        raise NotImplementedError

    def run(self) -> Run:
        while (key := self.choose()) is not None:
            self.moved.add(key)
            element = next((self.cursors.get(key) or self.cursor(key)).elements, END)
            if element is END:
                self.finish(key)
            else:
                yield element

    def skip(self, count: int) -> int:
        passed = 0
        while passed < count and (key := self.choose()) is not None:
            self.moved.add(key)
            if self.cursor(key).advance(1):
                passed += 1
            else:
                self.finish(key)
        return passed


class Sample(Nary):
    op = "sample_from_datasets"
    layout = {"draws": Kind.COUNT, "inputs": Kind.INPUTS}
    adaptable = ("weights", "draws")
    weights: dict[Key, float] = arg(_weights)
    seed: int = arg(checks.seed)
    stop_on_empty_dataset: bool = arg(checks.flag)

    def validate(self) -> None:
        if self.weights.keys() != self.datasets.keys():
            raise ValueError(
                f"there must be one weight for each dataset, but the datasets are {list(self.datasets)} "
                f"and the weights are for {list(self.weights)}"
            )

    @property
    def active(self) -> list[Stage]:
        return [stage for key, stage in self.datasets.items() if self.weights[key]]

    def measure(self) -> int:
        lengths = [stage.cardinality for stage in self.active]
        if self.stop_on_empty_dataset:
            return INFINITE if set(lengths) == {INFINITE} else UNKNOWN
        return cardinality.total(lengths)

    @property
    def endless(self) -> bool:
        return (all if self.stop_on_empty_dataset else any)(stage.endless for stage in self.active)

    @property
    def reshuffles(self) -> bool:
        return True

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _SampleCursor(self, ctx, state)


class _SampleCursor(_ChoosingCursor[Sample]):
    def start(self, state: Snapshot) -> None:
        self.draws, states = saved_or(state, 0, ())
        self.weights = self.ctx.schedule(self.stage.weights)
        self.key = derive("mixture", self.stage.seed, self.ctx.epoch_key)
        self.planned: Iterator[Key] = iter(())
        self.open_inputs(states)

    def _plan(self) -> list[Key]:
        """The next few choices, as long as no input ends."""
        finished = set(self.finished())
        until, weights = self.weights.at(self.draws)
        live = [key for key in self.stage.datasets if weights.get(key) and key not in finished]
        if not live or (finished and self.stage.stop_on_empty_dataset):
            return []
        # Integer arithmetic, in which every float is exact, gives the same thresholds on every platform.
        ratios = [weights[key].as_integer_ratio() for key in live]
        scale = max(denominator for _, denominator in ratios)
        *sums, whole = accumulate(numerator * (scale // denominator) for numerator, denominator in ratios)
        thresholds = np.array([(part << 64) // whole for part in sums], dtype=np.uint64)
        values = draws(self.key, self.draws, 1024 if until == math.inf else min(int(until) - self.draws, 1024))
        return [live[index] for index in np.searchsorted(thresholds, values, side="right").tolist()]

    def choose(self) -> Key:
        key = next(self.planned, None)
        if key is None:
            self.planned = iter(self._plan())
            key = next(self.planned, None)
        self.draws += key is not None
        return key

    def finish(self, key: Key) -> None:
        super().finish(key)
        self.planned = iter(())

    def snapshot(self) -> Snapshot:
        return self.draws, super().snapshot()


class Choose(Nary):
    """The last of its inputs, `CHOICES`, holds the choices."""

    op = "choose_from_datasets"
    layout = {"inputs": Kind.INPUTS}
    stop_on_empty_dataset: bool = arg(checks.flag)

    def validate(self) -> None:
        if len(self.datasets) < 2 or list(self.datasets) != [*range(len(self.datasets) - 1), CHOICES]:
            raise ValueError("datasets must be a list of at least one Dataset")

    @property
    def endless(self) -> bool:
        return all(stage.endless for stage in self.datasets.values())

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ChooseCursor(self, ctx, state)


class _ChooseCursor(_ChoosingCursor[Choose]):
    def start(self, state: Snapshot) -> None:
        self.sources = len(self.stage.datasets) - 1
        self.open_inputs(state or ())
        self._count_finished()

    def _count_finished(self) -> None:
        self.over = len(self.finished()) >= (1 if self.stage.stop_on_empty_dataset else self.sources)

    def finish(self, key: Key) -> None:
        super().finish(key)
        self._count_finished()

    def choose(self) -> Key:
        if self.over:
            return None
        self.moved.add(CHOICES)
        if (choice := next(self.cursor(CHOICES).elements, END)) is END:
            return None
        if not hasattr(choice, "__index__") or not 0 <= operator.index(choice) < self.sources:
            raise ValueError(f"choose_from_datasets: a choice must be from 0 to {self.sources - 1}, but got {choice!r}")
        return operator.index(choice)
