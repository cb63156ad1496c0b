"""Random access over an old list: the pass keeps its length and its order, and omits the files that are gone."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ckptds.common.lazy import lazy
from ckptds.elements.nest import leaves_of
from ckptds.kernel.chunk import Chunk, Keep, kept_within
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Run, require
from ckptds.kernel.facts import Facts, one_to_one
from ckptds.kernel.indexing import MAX_INDEX, Indexed
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Indices, Stage, Unary, arg
from ckptds.ops.batching import Batch, Batching
from ckptds.ops.counting import AssertCardinality, Enumerate
from ckptds.ops.mapping import Mapping
from ckptds.plans.old_files.routes import GAP, Clock, Listed

_BLOCK = 4096


class OldPass(Unary):
    """Its input is a source, or a stage that reads sources by index, so the snapshot is one index."""

    op = "exclude"
    tag = ""
    transparent = True
    whole: Stage = arg()
    """The input, as no later plan has rewritten it."""
    yields_gaps: bool = arg()

    @lazy
    def facts(self) -> Facts:
        return one_to_one(self)

    def during(self, stage: Stage, epoch: Clock) -> Stage:
        if isinstance(stage, Listed):
            return stage.during(epoch)
        before, stage = stage, stage.with_inputs({key: self.during(each, epoch) for key, each in stage.inputs.items()})
        if isinstance(stage, AssertCardinality) and before.facts.last_switch > epoch:
            return stage.replace(expected_cardinality=stage.input.facts.cardinality)
        return stage

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        sources = (each for each in self.whole.walk() if isinstance(each, Listed) and not each.yields_gaps)
        if self.facts.last_switch > ctx.epoch and any(each.lacks_elements() for each in sources):
            return _OmittingCursor(self, ctx, state)
        return ctx.open(self.during(self.input, ctx.epoch), state)

    def __repr__(self) -> str:
        return repr(self.input)


class _Positions(Indexed):
    """In place of each element of a source: the position in the pass from which on it is left out."""

    op = "exclude"
    tag = ""
    length: int = arg()
    find: Callable[[Indices], Indices] = arg()

    def count_elements(self) -> int:
        return self.length

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        positions = self.find(indices)
        return Chunk(len(indices), positions.tolist, lambda: positions)


def _shadow(stage: Stage, epoch: Clock) -> Stage:
    """A stage that picks the same indices as `stage`, but reads nothing and calls no function."""
    if isinstance(stage, Listed) and not stage.yields_gaps:
        return _Positions(stage.facts.cardinality, partial(stage.left_out_from, epoch))
    if not stage.inputs:
        return _Positions(stage.facts.cardinality, partial(np.full_like, fill_value=MAX_INDEX))
    inputs = {key: _shadow(each, epoch) for key, each in stage.inputs.items()}
    if isinstance(stage, Mapping | Enumerate):
        return inputs[None]
    if isinstance(stage, Batching):
        return Batch(inputs[None], stage.batch_size, stage.drop_remainder)
    return stage.with_inputs(inputs)


def _earliest(element: Any) -> int:
    return element if type(element) is int else min(int(np.min(leaf)) for _, leaf in leaves_of(element))


class _OmittingCursor(Cursor[OldPass]):
    has_columns = True

    def start(self, state: Snapshot) -> None:
        stage, epoch = self.stage, self.ctx.epoch
        self.real = stage.during(stage.input, epoch)
        self.shadow = _shadow(stage.during(stage.whole, epoch), epoch)
        self.index: int = state or 0
        self.length = self.shadow.facts.cardinality
        require(self.index <= self.length, stage)
        self.first, self.kept = self.index, np.empty(0, np.int64)
        self.stop = self.index
        """`kept` has the indices from `first` to `stop` that are not left out."""

    def _kept_from(self, start: int) -> Indices:
        """Those of one block. Afterwards `stop` is the block's end."""
        if not self.first <= start < self.stop:
            self.first, self.stop = start, min(start + _BLOCK, self.length)
            indices = np.arange(start, self.stop, dtype=np.int64)
            chunk = self.shadow.fetch(self.ctx._replace(hooks=()), indices)
            positions = chunk.columns() if chunk.columns else None
            if not isinstance(positions, np.ndarray) or positions.ndim > 1:
                positions = np.fromiter(map(_earliest, chunk), np.int64)
            self.kept = indices[indices < positions]
        return self.kept[np.searchsorted(self.kept, start) :]

    def _take(self, count: int) -> Iterator[Indices]:
        """Pass over up to `count` elements, and yield their indices."""
        self.restart()
        while count and self.index < self.length:
            kept = self._kept_from(self.index)[:count]
            count -= len(kept)
            self.index = self.stop if count else int(kept[-1]) + 1
            yield kept

    def run(self) -> Run:
        size = 1  # Small at first, since the caller may advance again after one element.
        while self.index < self.length:
            kept = self._kept_from(self.index)[:size]
            stop = int(kept[-1]) + 1 if len(kept) else self.stop
            rows: Iterator[Any] = iter(self.ctx.fetch(self.real, kept) if len(kept) else ())
            for index in [*kept.tolist(), stop]:
                while self.stage.yields_gaps and self.index < index:
                    self.index += 1
                    yield GAP
                if index < stop:
                    element = next(rows)
                    self.index = index + 1
                    yield element
            self.index, size = stop, min(size * 64, _BLOCK)

    def snapshot(self) -> Snapshot:
        return self.index

    def skip(self, count: int) -> int:
        if not self.stage.yields_gaps:
            return sum(map(len, self._take(count)))
        self.restart()
        count = min(count, self.length - self.index)
        self.index += count
        return count

    def read(self, count: int, keep: Keep = None) -> Chunk:
        if self.stage.yields_gaps or (keep is None and not self.has_columns):
            return super().read(count, keep)
        indices = np.concatenate([np.empty(0, np.int64), *self._take(count)])
        wanted = indices[list(kept_within(keep, 0, len(indices)))]
        chunk = self.ctx.fetch(self.real, wanted) if len(wanted) else Chunk.of([])
        self.has_columns = chunk.columns is not None  # Without them `run` is better: it fetches far ahead.
        chunk.span = len(indices)
        return chunk
