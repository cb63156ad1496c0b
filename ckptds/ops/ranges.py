"""Sources of evenly spaced integers."""

from collections.abc import Iterable, Iterator
from itertools import count as count_from
from typing import Any

import numpy as np

from ckptds.core import checks
from ckptds.core.cardinality import INFINITE
from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run
from ckptds.core.indexing import MAX_INDEX, IndexCursor, Indexed
from ckptds.core.layout import Snapshot
from ckptds.core.stage import Indices, arg


def _number_type(name: str, value: Any) -> str:
    if isinstance(value, str) and not value.isalnum():
        raise TypeError(f"{name} must be an integer or floating-point dtype, but got {value!r}")
    dtype = np.dtype(value)
    if dtype.kind not in "iuf":
        raise TypeError(f"{name} must be an integer or floating-point dtype, but got {dtype}")
    return str(dtype.name)


class _Progression(Indexed):
    start: int = arg(checks.whole)
    step: int = arg(checks.whole)
    dtype: str | None = arg(checks.optional(_number_type))

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ProgressionCursor(self, ctx, state)

    def typed(self, values: Iterable[int]) -> Iterable[Any]:
        return values if self.dtype is None else map(np.dtype(self.dtype).type, values)

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        return iter(self.typed(self.start + index * self.step for index in indices.tolist()))

    @property
    def reach(self) -> int:
        """How many of the first elements int64 arithmetic gets right."""
        fits = self.dtype is None and max(abs(self.start), abs(self.step)) <= MAX_INDEX
        return (MAX_INDEX - abs(self.start)) // max(abs(self.step), 1) if fits else 0

    @property
    def gathers(self) -> bool:
        return 0 <= self.cardinality <= self.reach

    def gather(self, ctx: Context, indices: Indices) -> Any:
        return indices * self.step + self.start


class Range(_Progression):
    op = "range"
    stop: int = arg(checks.whole)

    def validate(self) -> None:
        if not self.step:
            raise ValueError("step must not be 0")
        if self.cardinality and self.dtype and np.dtype(self.dtype).kind != "f":
            limits, last = np.iinfo(self.dtype), self.start + (self.cardinality - 1) * self.step
            if not (limits.min <= min(self.start, last) and max(self.start, last) <= limits.max):
                raise ValueError(f"output_type={self.dtype} cannot hold the values from {self.start} to {last}")

    def measure(self) -> int:
        return max(-((self.start - self.stop) // self.step), 0)

    def __repr__(self) -> str:
        shown = (
            [self.start, self.stop, self.step]
            if self.step != 1
            else [self.start, self.stop]
            if self.start
            else [self.stop]
        )
        return f"range({', '.join(map(str, shown))}{f', output_type={self.dtype}' if self.dtype else ''})"


class Counter(_Progression):
    op = "counter"

    def measure(self) -> int:
        return INFINITE


class _ProgressionCursor(IndexCursor[_Progression]):
    def run(self) -> Run:
        stage = self.stage
        first = stage.start + self.index * stage.step
        values = range(first, stage.stop, stage.step) if isinstance(stage, Range) else count_from(first, stage.step)
        for self.index, value in enumerate(stage.typed(values), self.index + 1):  # noqa: B020
            yield value

    def stackable(self) -> int:
        reach = self.stage.reach
        return max((reach if self.length < 0 else min(reach, self.length)) - self.index, 0)
