"""Index space: cursors and stages for datasets with random access."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from ckptds.common.lazy import lazy
from ckptds.kernel.chunk import Chunk, Keep, kept_within
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Run, require
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.stage import Indices, Stage

S = TypeVar("S", bound=Stage)

MAX_INDEX = 2**63 - 1


class IndexCursor(Cursor[S]):
    """Reads an indexable stage in order. Its snapshot is the index."""

    has_columns = True
    """Until a chunk shows otherwise."""

    def start(self, state: Snapshot) -> None:
        self.index: int = state or 0
        self.length = self.stage.facts.cardinality
        require(self.length < 0 or self.index <= self.length, self.stage)

    def fetch(self, start: int, stop: int, stride: int = 1) -> Chunk:
        return self.stage.fetch(self.ctx, np.arange(start, stop, stride, dtype=np.int64))

    def run(self) -> Run:
        size = 1  # Small at first, since the caller may advance again after one element.
        while self.index < self.length:
            for element in self.fetch(self.index, min(self.index + size, self.length)):
                self.index += 1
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

    def read(self, count: int, keep: Keep = None) -> Chunk:
        start = self.index
        stop = start + count if self.length < 0 else min(start + count, self.length)
        if stop > MAX_INDEX or stop == start or (keep is None and not self.has_columns):
            return super().read(count, keep)
        if keep is None:
            chunk = self.fetch(start, stop)
            if chunk.columns is None:  # Then `run` is better: it fetches far ahead, which keeps workers busy.
                self.has_columns = False
                return super().read(count)
        elif not (kept := kept_within(keep, 0, stop - start)):
            chunk = Chunk.of([])
        elif isinstance(kept, range):
            chunk = self.fetch(start + kept[0], start + kept[-1] + 1, min(kept.step, stop))
        else:
            chunk = self.stage.fetch(self.ctx, np.array(kept, np.int64) + start)
        self.restart()
        self.index, chunk.span = stop, stop - start
        return chunk


class Indexed(Stage):
    """A source with random access. Subclasses write `count_elements` and `fetch`."""

    layout = {"index": Kind.COUNT}

    def count_elements(self) -> int:
        raise NotImplementedError

    @lazy
    def facts(self) -> Facts:
        return Facts(self, cardinality=self.count_elements, indexable=True)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return IndexCursor(self, ctx, state)


def scaled(indices: Indices, scale: int, offset: int) -> Indices:
    """`indices * scale + offset`, refusing to wrap around."""
    if len(indices) and max(int(indices.max()), 1) * scale + offset > MAX_INDEX:
        raise IndexError(f"random access reaches only the first {MAX_INDEX} elements of a dataset")
    return indices * scale + offset


def placed(starts: Indices, indices: Indices) -> tuple[Indices, Indices]:
    """For sources laid end to end from these starts: the source that each index falls in, and its index there."""
    which = np.searchsorted(starts, indices, side="right") - 1
    return which, indices - starts[which]


def routed(groups: Indices, indices: Indices, fetch: Callable[[int, Indices], Chunk]) -> Chunk:
    """The elements at `indices`, in order. Each belongs to a group, and `fetch(group, indices)` reads one group."""
    if len(groups) and groups.min() == groups.max():
        return fetch(int(groups[0]), indices)

    def rows() -> Iterator[Any]:
        order = np.argsort(groups, kind="stable")
        names, starts = np.unique(groups[order], return_index=True)
        pieces = np.split(indices[order], starts[1:])
        readers = {name: iter(fetch(name, piece)) for name, piece in zip(names.tolist(), pieces, strict=False)}
        for group in groups.tolist():
            yield next(readers[group])

    return Chunk(len(indices), rows)
