"""`split`: disjoint parts of a dataset, the same in every epoch."""

import math
import numbers
import reprlib
from collections.abc import Iterator
from fractions import Fraction
from itertools import count as count_from
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.kernel.changes import Accepted, Effect, Refusal, by_index
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run
from ckptds.kernel.facts import Facts, Lineage, one_to_one
from ckptds.kernel.indexing import MAX_INDEX, IndexCursor
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.randomness import derive, draws, permute
from ckptds.kernel.stage import Indices, Stage, Unary, arg
from ckptds.kernel.stations import Station
from ckptds.ops.counting import CountingCursor

_DRAWS = 1024


def _fractions(name: str, values: Any) -> tuple[float, ...]:
    if not isinstance(values, list | tuple) or not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError(f"{name} must be a list or a dict of numbers, but got {reprlib.repr(values)}")
    if not all(0 <= value <= 1 for value in values) or not math.isclose(sum(values), 1, abs_tol=1e-6):
        raise ValueError(f"{name} must lie between 0 and 1 and add up to 1, but got {reprlib.repr(values)}")
    return tuple(map(float, values))


class _Split(Unary):
    """Its input always runs in its first epoch, so that an element's index says which part it belongs to."""

    fractions: tuple[float, ...] = arg(_fractions)
    part: int = arg(checks.natural)
    seed: int = arg(checks.seed)

    def validate(self) -> None:
        if self.part >= len(self.fractions):
            raise ValueError(f"part must be less than {len(self.fractions)}, but got {self.part}")

    def bounds(self, length: int) -> tuple[int, int]:
        """This part's stretch of `range(length)`."""
        shares = list(map(Fraction, self.fractions))
        start, stop = (round(length * sum(shares[:part]) / sum(shares)) for part in (self.part, self.part + 1))
        return start, stop

    def lineage(self) -> Lineage:
        """Each part gets its own random draws, as each shard does. A negative count marks it as a part of a split."""
        upstream = self.input.facts.lineage
        return upstream._replace(shards=(*upstream.shards, (-len(self.fractions), self.part)))

    @classmethod
    def bear(cls, effect: Effect, saved: Station) -> Accepted | Refusal:
        return by_index(effect, saved, exact=(Effect.VALUES,), risky=(Effect.DOUBT,))


def split(stage: Stage, fractions: Any, part: int, seed: int | None) -> Stage:
    if stage.facts.endless:
        raise ValueError("split: the dataset has no end. Split it first, and repeat each part.")
    exact = stage.facts.indexable and 0 <= stage.facts.cardinality <= MAX_INDEX
    return (IndexSplit if exact else StreamSplit)(stage, fractions, part, seed)


class IndexSplit(_Split):
    op = "split"
    layout = {"index": Kind.COUNT}

    def validate(self) -> None:
        super().validate()
        if not (self.input.facts.indexable and 0 <= self.input.facts.cardinality <= MAX_INDEX):
            raise ValueError("exact sizes need random access")

    @lazy
    def stretch(self) -> tuple[int, int]:
        return self.bounds(self.input.facts.cardinality)

    @lazy
    def facts(self) -> Facts:
        fixed = {"reshuffles": False, "varies": False, "lineage": self.lineage}
        return one_to_one(self, cardinality=lambda: self.stretch[1] - self.stretch[0], **fixed)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return IndexCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        chosen = permute(derive("split", self.seed), self.input.facts.cardinality, indices + self.stretch[0])
        return ctx.in_first_epoch().fetch(self.input, chosen)


class StreamSplit(_Split):
    op = "split"
    tag = "stream_split"
    divides = True
    layout = {"read": Kind.COUNT, "input": Kind.INPUT}

    @lazy
    def facts(self) -> Facts:
        return Facts(self, reshuffles=False, varies=False, lineage=self.lineage)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _StreamSplitCursor(self, ctx.in_first_epoch(), state)


class _StreamSplitCursor(CountingCursor[StreamSplit]):
    def _gaps(self) -> Iterator[tuple[int, bool]]:
        """How many elements to pass over, and whether the one after those is this part's."""
        key, (low, high) = derive("split", self.stage.seed), self.stage.bounds(2**63)
        for first in count_from(self.passed, _DRAWS):
            values = draws(key, first, _DRAWS) >> 1
            for offset in ((values >= low) & (values < high)).nonzero()[0].tolist():
                yield first + offset - self.passed, True
            yield first + _DRAWS - self.passed, False

    def run(self) -> Run:
        for gap, own in self._gaps():
            if super().skip(gap) < gap or (own and (element := next(self.input.elements, END)) is END):
                return
            if own:
                self.passed += 1
                yield element

    def skip(self, count: int) -> int:
        self.restart()
        passed = 0
        for gap, own in self._gaps():
            if passed == count or super().skip(gap + own) < gap + own:
                break
            passed += own
        return passed
