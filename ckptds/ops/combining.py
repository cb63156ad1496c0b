"""`zip` and `concatenate`."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.elements.nest import is_structure, keys_of, leaves_of, like, map_leaves
from ckptds.kernel.changes import (
    IN_STEP,
    REGROUPS,
)
from ckptds.kernel.chunk import Chunk, Keep, kept_within, read_across
from ckptds.kernel.context import Context, Key
from ckptds.kernel.cursor import Cursor, Nothing, Run, require, saved_or
from ckptds.kernel.facts import Facts, shortest, total
from ckptds.kernel.indexing import MAX_INDEX, placed, routed
from ckptds.kernel.layout import FINISHED, Kind, Snapshot
from ckptds.kernel.stage import Indices, Nary, Stage, arg, stage_of
from ckptds.ops.prefetch import Prefetch

N = TypeVar("N", bound=Nary)


class NaryCursor(Cursor[N]):
    """Keeps a cursor for each input that has started. One that has finished is replaced by a `Nothing`."""

    cursors: dict[Key, Cursor[Any]]

    def open_inputs(self, states: Sequence[tuple[Key, Snapshot]]) -> None:
        self.cursors = {}
        self.ended = {key for key, state in states if state is FINISHED}
        for key, state in dict(states).items():
            self.cursors[key] = Nothing(FINISHED) if state is FINISHED else self._open(key, state)

    def _open(self, key: Key, state: Snapshot) -> Cursor[Any]:
        return self.ctx.open(self.stage.datasets[key], state)

    def cursor(self, key: Key) -> Cursor[Any]:
        if key not in self.cursors:
            self.cursors[key] = self._open(key, None)
        return self.cursors[key]

    def finish(self, key: Key) -> None:
        self.cursors[key].close()
        self.cursors[key] = Nothing(FINISHED)
        self.ended.add(key)

    def snapshot(self) -> Snapshot:
        return tuple([(key, cursor.snapshot()) for key, cursor in self.cursors.items()])

    def release(self) -> None:
        for cursor in getattr(self, "cursors", {}).values():
            cursor.close()


class _Numbered(Nary):
    def validate(self) -> None:
        if list(self.datasets) != list(range(len(self.datasets))):
            raise ValueError("datasets must be numbered from 0")

    @property
    def lengths(self) -> list[int]:
        return [stage.facts.cardinality for stage in self.datasets.values()]

    def all_indexable(self) -> bool:
        return all(stage.facts.indexable for stage in self.datasets.values())


class Zip(_Numbered):
    op = "zip"
    layout = {"inputs": Kind.INPUTS}
    bears = IN_STEP
    structure: Any = arg(checks.plain)
    """The structure of an element, with the number of an input at each leaf."""

    @classmethod
    def of(cls, datasets: Any) -> "Zip":
        # Inputs are numbered in an order that does not depend on the order of a dict's items.
        leaves = sorted(
            leaves_of(datasets),
            key=lambda found: [(type(key) is int, key if type(key) is int else repr(key)) for key in found[0]],
        )
        numbers = {path: number for number, (path, _) in enumerate(leaves)}

        def numbered(value: Any, path: tuple[Any, ...]) -> Any:
            if not is_structure(value):
                return numbers[path]
            return like(value, [numbered(value[key], (*path, key)) for key in keys_of(value)])

        return cls({number: dataset for number, (_, dataset) in enumerate(leaves)}, numbered(datasets, ()))

    def validate(self) -> None:
        super().validate()
        numbers = [leaf for _, leaf in leaves_of(self.structure)]
        if set(map(type, numbers)) != {int} or sorted(numbers) != list(self.datasets):
            raise ValueError("structure must name each input once")

    def assemble(self, values: Sequence[Any]) -> Any:
        return map_leaves(values.__getitem__, self.structure)

    def assembled(self, inputs: list[Iterator[Any]]) -> Iterator[Any]:
        rows = zip(*inputs, strict=False)
        is_flat = type(self.structure) is tuple and self.structure == tuple(self.datasets)
        return rows if is_flat else map(self.assemble, rows)

    @lazy
    def facts(self) -> Facts:
        return Facts(self, cardinality=lambda: shortest(self.lengths), indexable=self.all_indexable)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ZipCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        return self.zipped([ctx.fetch(stage, indices) for stage in self.datasets.values()])

    def zipped(self, chunks: list[Chunk]) -> Chunk:
        sizes, columns = {chunk.size for chunk in chunks}, [chunk.columns for chunk in chunks if chunk.columns]
        zipped = Chunk(min(sizes), lambda: self.assembled(list(map(iter, chunks))))
        if len(sizes) == 1 and len(columns) == len(chunks):
            zipped.columns = lambda: self.assemble([each() for each in columns])
        return zipped

    def __repr__(self) -> str:
        return f"zip({self.assemble(list(self.datasets.values()))!r})"


class _ZipCursor(NaryCursor[Zip]):
    """When one input ends they all finish, since some may by then be an element ahead of the others."""

    def start(self, state: Snapshot) -> None:
        require(state is None or [key for key, _ in state] == list(self.stage.datasets), self.stage)
        self.open_inputs(state or [(key, None) for key in self.stage.datasets])

    def _finish_all(self) -> None:
        for key in self.stage.datasets:
            self.finish(key)

    def run(self) -> Run:
        for element in self.stage.assembled([cursor.elements for cursor in self.cursors.values()]):  # noqa: UP028
            yield element
        self._finish_all()

    def skip(self, count: int) -> int:
        left, most = count, 1024
        while left:  # In growing steps, so that an endless stream is not read far past the end of a short one.
            passed = wanted = min(left, most)
            for cursor in self.cursors.values():
                passed = cursor.advance(passed)
            left -= passed
            most *= 2
            if passed < wanted:
                self.restart()
                self._finish_all()
                break
        return count - left

    def read(self, count: int, keep: Keep = None) -> Chunk:
        """The shortest input goes first, so that no other is read past its end. That takes known lengths."""
        if not self.stage.facts.indexable:
            return super().read(count, keep)
        lengths, chunks, span = self.stage.lengths, {}, count
        for key in sorted(range(len(lengths)), key=lambda key: (lengths[key] < 0, lengths[key])):
            chunks[key] = self.cursors[key].read(span, keep and kept_within(keep, 0, span)) if span else Chunk.of([])
            span = chunks[key].span
        chunk = self.stage.zipped([chunks[key] for key in range(len(lengths))])
        chunk.span = span
        if span < count:
            self.restart()
            self._finish_all()
        return chunk


class Concatenate(_Numbered):
    op = "concatenate"
    layout = {"input": Kind.CURRENT}
    bears = REGROUPS

    @classmethod
    def of(cls, first: Stage, second: Any) -> "Concatenate":
        """A chain of concatenations is one stage, however long it grows."""
        return cls(dict(enumerate([*cls._pieces(first), stage_of("concatenate: dataset", second)])))

    @classmethod
    def _pieces(cls, stage: Stage) -> list[Stage]:
        """A prefetch within the chain moves onto each piece before it, so that it leaves no trace in a state."""
        if isinstance(stage, Prefetch):
            pieces = cls._pieces(stage.input)
            return [each if isinstance(each, Prefetch) else Prefetch(each, stage.buffer_size) for each in pieces]
        return list(stage.datasets.values()) if isinstance(stage, Concatenate) else [stage]

    @lazy
    def facts(self) -> Facts:
        return Facts(
            self,
            cardinality=lambda: total(self.lengths),
            indexable=self.all_indexable,
            endless=lambda: any(stage.facts.endless for stage in self.datasets.values()),
        )

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ConcatenateCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        offsets = list(accumulate((MAX_INDEX if length < 0 else length for length in self.lengths), initial=0))
        starts = np.array(offsets[: bisect_right(offsets, MAX_INDEX - 1)], dtype=np.int64)
        return routed(*placed(starts, indices), lambda key, own: ctx.fetch(self.datasets[key], own))


class _ConcatenateCursor(Cursor[Concatenate]):
    input: Cursor[Any] = Nothing()

    def start(self, state: Snapshot) -> None:
        self.key, inner = saved_or(state, 0, None)
        self.input = self.ctx.open(self.stage.datasets[self.key], inner)

    def _next_input(self) -> bool:
        if self.key + 1 == len(self.stage.datasets):
            return False
        self.input.close()
        self.key += 1
        self.input = self.ctx.open(self.stage.datasets[self.key])
        return True

    def run(self) -> Run:
        yield from self.input.elements
        while self._next_input():
            yield from self.input.elements

    def snapshot(self) -> Snapshot:
        return self.key, self.input.snapshot()

    def skip(self, count: int) -> int:
        self.restart()
        passed = self.input.advance(count)
        while passed < count and self._next_input():
            passed += self.input.advance(count - passed)
        return passed

    def read(self, count: int, keep: Keep = None) -> Chunk:
        chunk = self.input.read(count, keep)
        return chunk if chunk.span == count else read_across(chunk, count, keep, super().read)

    def release(self) -> None:
        self.input.close()
