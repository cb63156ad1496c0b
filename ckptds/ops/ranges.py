"""Sources of evenly spaced integers."""

from collections.abc import Iterable
from itertools import count as count_from
from typing import Any

import numpy as np

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Run
from ckptds.kernel.facts import INFINITE
from ckptds.kernel.indexing import MAX_INDEX, IndexCursor, Indexed
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Indices, arg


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

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        start, step, reach = self.start, self.step, self.reach
        chunk = Chunk(len(indices), lambda: self.typed(start + index * step for index in indices.tolist()))
        if reach and (0 <= self.facts.cardinality <= reach or indices.max(initial=0) < reach):
            chunk.columns = lambda: indices * step + start
        return chunk

    @lazy
    def reach(self) -> int:
        """How many of the first elements int64 arithmetic gets right."""
        fits = self.dtype is None and max(abs(self.start), abs(self.step)) <= MAX_INDEX
        return (MAX_INDEX - abs(self.start)) // max(abs(self.step), 1) if fits else 0


class Range(_Progression):
    op = "range"
    stop: int = arg(checks.whole)

    def validate(self) -> None:
        if not self.step:
            raise ValueError("step must not be 0")
        if self.facts.cardinality and self.dtype and np.dtype(self.dtype).kind != "f":
            limits, last = np.iinfo(self.dtype), self.start + (self.facts.cardinality - 1) * self.step
            if not (limits.min <= min(self.start, last) and max(self.start, last) <= limits.max):
                raise ValueError(f"output_type={self.dtype} cannot hold the values from {self.start} to {last}")

    def count_elements(self) -> int:
        return max(-((self.start - self.stop) // self.step), 0)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        if (self.start, self.step, self.dtype) == (0, 1, None):
            return _CountingCursor(self, ctx, state)
        return super().open(ctx, state)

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

    def count_elements(self) -> int:
        return INFINITE


class _ProgressionCursor(IndexCursor[_Progression]):
    def run(self) -> Run:
        stage = self.stage
        first = stage.start + self.index * stage.step
        values = range(first, stage.stop, stage.step) if isinstance(stage, Range) else count_from(first, stage.step)
        for value in stage.typed(values):
            self.index += 1
            yield value


class _CountingCursor(IndexCursor[Range]):
    """For `range(n)`, where the index after one element is the next element. That saves making a second int."""

    def run(self) -> Run:
        value = self.index
        for index in range(value + 1, self.length + 1):
            self.index = index
            yield value
            value = index
