"""`zip` and `concatenate`."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from ckptds.core import cardinality, checks
from ckptds.core.context import Context, Key
from ckptds.core.cursor import Cursor, Nothing, Run, require, saved_or
from ckptds.core.indexing import MAX_INDEX, routed
from ckptds.core.layout import FINISHED, Kind, Snapshot
from ckptds.core.nest import is_structure, keys_of, leaves_of, like, map_leaves
from ckptds.core.stage import Indices, Nary, Stage, arg, stage_of
from ckptds.ops.prefetch import Prefetch

N = TypeVar("N", bound=Nary)


class NaryCursor(Cursor[N]):
    """Keeps a cursor for each input that has started. One that has finished is replaced by a `Nothing`."""

    cursors: dict[Key, Cursor[Any]]

    def open_inputs(self, states: Sequence[tuple[Key, Snapshot]]) -> None:
        self.cursors = {}
        for key, state in dict(states).items():
            self.cursors[key] = Nothing(FINISHED) if state is FINISHED else self.stage.open_input(key, self.ctx, state)

    def cursor(self, key: Key) -> Cursor[Any]:
        if key not in self.cursors:
            self.cursors[key] = self.stage.open_input(key, self.ctx, None)
            self.cursors = {each: self.cursors[each] for each in self.stage.datasets if each in self.cursors}
        return self.cursors[key]

    def finish(self, key: Key) -> None:
        self.cursors[key].close()
        self.cursors[key] = Nothing(FINISHED)

    def finished(self) -> list[Key]:
        return [key for key, cursor in self.cursors.items() if type(cursor) is Nothing]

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
        return [stage.cardinality for stage in self.datasets.values()]

    @property
    def indexable(self) -> bool:
        return all(stage.indexable for stage in self.datasets.values())


class Zip(_Numbered):
    op = "zip"
    layout = {"inputs": Kind.INPUTS}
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

    def measure(self) -> int:
        return cardinality.shortest(self.lengths)

    @property
    def endless(self) -> bool:
        return all(stage.endless for stage in self.datasets.values())

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ZipCursor(self, ctx, state)

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        return self.assembled([stage.rows(ctx, indices) for stage in self.datasets.values()])

    @property
    def gathers(self) -> bool:
        return all(stage.gathers for stage in self.datasets.values())

    def gather(self, ctx: Context, indices: Indices) -> Any:
        return self.assemble([stage.gather(ctx, indices) for stage in self.datasets.values()])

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

    def stackable(self) -> int:
        return min(cursor.stackable() for cursor in self.cursors.values())

    def stack(self, count: int, stride: int) -> Any:
        return self.stage.assemble([cursor.stack(count, stride) for cursor in self.cursors.values()])


class Concatenate(_Numbered):
    op = "concatenate"
    layout = {"input": Kind.CURRENT}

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

    def measure(self) -> int:
        return cardinality.total(self.lengths)

    @property
    def endless(self) -> bool:
        return any(stage.endless for stage in self.datasets.values())

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ConcatenateCursor(self, ctx, state)

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        offsets = list(accumulate((MAX_INDEX if length < 0 else length for length in self.lengths), initial=0))
        starts = np.array(offsets[: bisect_right(offsets, MAX_INDEX - 1)], dtype=np.int64)
        which = np.searchsorted(starts, indices, side="right") - 1
        return routed(which, indices - starts[which], lambda key, own: self.datasets[key].rows(ctx, own))


class _ConcatenateCursor(Cursor[Concatenate]):
    input: Cursor[Any] = Nothing()

    def start(self, state: Snapshot) -> None:
        self.key, inner = saved_or(state, 0, None)
        self.input = self.stage.open_input(self.key, self.ctx, inner)

    def _next_input(self) -> bool:
        if self.key + 1 == len(self.stage.datasets):
            return False
        self.input.close()
        self.key += 1
        self.input = self.stage.open_input(self.key, self.ctx, None)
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

    def stackable(self) -> int:
        return self.input.stackable()

    def stack(self, count: int, stride: int) -> Any:
        return self.input.stack(count, stride)

    def release(self) -> None:
        self.input.close()
