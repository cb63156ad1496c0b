"""Index space: cursors and stages for datasets with random access."""

from collections.abc import Callable, Iterator
from itertools import count as count_from
from typing import Any, TypeVar

import numpy as np

from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run, require
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.stage import Indices, Stage, Unary

S = TypeVar("S", bound=Stage)

MAX_INDEX = 2**63 - 1


class IndexCursor(Cursor[S]):
    """Reads a finite, indexable stage in order. Its snapshot is the index."""

    def start(self, state: Snapshot) -> None:
        self.index: int = state or 0
        self.length = self.stage.cardinality
        self.source: Stage = self.stage
        self.gathers = self.stage.gathers
        require(self.length < 0 or self.index <= self.length, self.stage)

    def indices(self, start: int, stop: int, stride: int = 1) -> Indices:
        """Where in `source` the elements `range(start, stop, stride)` lie."""
        return np.arange(start, stop, stride, dtype=np.int64)

    def run(self) -> Run:
        size = 1  # Small at first, since the caller may advance again after one element.
        while self.index < self.length:
            rows = self.source.rows(self.ctx, self.indices(self.index, min(self.index + size, self.length)))
            for element, self.index in zip(rows, count_from(self.index + 1)):  # noqa: B020
                yield element
            size = min(size * 64, 4096)

    def snapshot(self) -> Snapshot:
        return self.index

    def skip(self, count: int) -> int:
        self.restart()
        if self.length >= 0:
            count = min(count, self.length - self.index)
        self.index += count
        return count

    def stackable(self) -> int:
        return self.length - self.index if self.gathers else 0

    def stack(self, count: int, stride: int) -> Any:
        self.restart()
        start = self.index
        self.index += (count - 1) * stride + 1
        return self.source.gather(self.ctx, self.indices(start, self.index, stride))


class Indexed(Stage):
    """A source with random access. Subclasses write `measure` and `rows`."""

    layout = {"index": Kind.COUNT}

    @property
    def indexable(self) -> bool:
        return True

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return IndexCursor(self, ctx, state)


class Reindexing(Unary):
    """A stage whose elements are its input's, at other indices."""

    def locate(self, ctx: Context, indices: Indices) -> Indices:
        return indices

    @property
    def indexable(self) -> bool:
        return self.input.indexable

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        return self.input.rows(ctx, self.locate(ctx, indices))

    @property
    def gathers(self) -> bool:
        return self.input.gathers

    def gather(self, ctx: Context, indices: Indices) -> Any:
        return self.input.gather(ctx, self.locate(ctx, indices))


def scaled(indices: Indices, scale: int, offset: int) -> Indices:
    """`indices * scale + offset`, refusing to wrap around."""
    if len(indices) and max(int(indices.max()), 1) * scale + offset > MAX_INDEX:
        raise IndexError(f"random access reaches only the first {MAX_INDEX} elements of a dataset")
    return indices * scale + offset


def routed(groups: Indices, indices: Indices, rows: Callable[[int, Indices], Iterator[Any]]) -> Iterator[Any]:
    """The rows at `indices`, in order. Each belongs to a group, and `rows(group, indices)` reads one group."""
    order = np.argsort(groups, kind="stable")
    names, starts = np.unique(groups[order], return_index=True)
    pieces = np.split(indices[order], starts[1:])
    readers = {name: rows(name, piece) for name, piece in zip(names.tolist(), pieces, strict=False)}
    for group in groups.tolist():
        yield next(readers[group])


def why_not_indexable(stage: Stage) -> str:
    first = next(each for each in stage.walk() if not each.indexable)
    return f"{first.op} makes this dataset a stream"
