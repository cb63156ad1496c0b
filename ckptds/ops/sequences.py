"""`from_sequence`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.elements.nest import copied, map_leaves
from ckptds.elements.stacking import stack
from ckptds.errors import CheckpointWarning
from ckptds.identity.data import TABLE, identify_content
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.data import Arguments, Data
from ckptds.kernel.indexing import Indexed
from ckptds.kernel.stage import Indices, Role, Stage, arg
from ckptds.ops.tables import Table, table_of, why_no_rows
from ckptds.ops.watching import Watch

_TRANSPARENT = (list, tuple, range, str, bytes, np.ndarray)
_FETCH = 32


def _sequence(name: str, value: Any) -> Any:
    if problem := why_no_rows(value):
        raise TypeError(f"{name} {problem}")
    if not hasattr(type(value), "__len__") or not hasattr(type(value), "__getitem__"):
        raise TypeError(
            f"{name} must have len() and [i], but got a {type(value).__name__}; for a stream use from_generator"
        )
    if isinstance(value, dict) and value and 0 not in value:
        raise TypeError(f"{name} is a dict, which has no item 0; for the rows of its columns use from_tensor_slices")
    return value


class _Items(Data):
    def identify(self, stage: "FromSequence") -> Arguments:
        found: Arguments = {"length": stage.facts.cardinality}
        if stage.identity is None and not self.is_opaque(stage):
            return found | identify_content(stage.obj)
        return found | {TABLE: [stage._table_digest]} if stage.identity is None and stage.table else found

    def summary(self, stage: "FromSequence") -> list[str]:
        return [f"{type(stage.obj).__name__} of {stage.facts.cardinality}"]

    def takes_io(self, stage: "FromSequence") -> bool:
        return stage.table is not None

    def is_opaque(self, stage: "FromSequence") -> bool:
        return not isinstance(stage.obj, _TRANSPARENT)


class FromSequence(Indexed):
    op = "from_sequence"
    data = _Items()
    obj: Any = arg(_sequence, Role.DATA)
    identity: Any = arg(checks.plain)

    def count_elements(self) -> int:
        return len(self.obj)

    @lazy
    def table(self) -> Table | None:
        return table_of(self.obj)

    @lazy
    def _table_digest(self) -> str:
        return self.table.digest() if self.table else ""

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        if not self.data.is_opaque(self) and not self._bulk:
            return Chunk(len(indices), lambda: (copied(self.obj[index]) for index in indices.tolist()))
        watch = Watch.of(self.op, self.obj, ctx)
        if not self._bulk:
            return Chunk(len(indices), partial(self._one_by_one, watch, indices))
        items = _Bulk(self, watch, indices.tolist())
        return Chunk(len(indices), items.rows, items.columns)

    def _one_by_one(self, watch: Watch, indices: Indices) -> Iterator[Any]:
        for get, stretch in watch.phases(self.obj.__getitem__, iter(indices.tolist())):
            for index in stretch:
                yield copied(get(index), objects=False)

    @lazy
    def _bulk(self) -> bool:
        """Tables and PyTorch's datasets may fetch many items in one call."""
        return callable(getattr(self.table or self.obj, "__getitems__", None))


class _Bulk:
    """Some items of a sequence that has `__getitems__`."""

    def __init__(self, stage: FromSequence, watch: Watch, indices: list[int]) -> None:
        self.source, self.watch, self.indices = stage.table or stage.obj, watch, indices
        self.block = stage.table.block if stage.table else _FETCH
        self.shared = not stage.data.is_opaque(stage) or bool(stage.table and stage.table.shares_objects)
        self.fetched: list[Any] | None = None

    def columns(self) -> Any:
        items = self._many(self.indices)
        self.fetched = items if self.block > 1 else None  # The witness may ask for the first rows too.
        return map_leaves(lambda leaf: copied(leaf) if leaf.dtype.hasobject else leaf, stack(items))

    def rows(self) -> Iterator[Any]:
        return (copied(item, objects=self.shared) for item in self.fetched or self._in_blocks())

    def _many(self, indices: list[int]) -> list[Any]:
        items = self.watch.call(self.source.__getitems__, indices)
        if not isinstance(items, list) or len(items) != len(indices):
            raise TypeError(
                f"from_sequence: __getitems__ must return a list of {len(indices)} items, one for each index"
            )
        return items

    def _in_blocks(self) -> Iterator[Any]:
        for start in range(0, len(self.indices), self.block):
            block = self.indices[start : start + self.block]
            try:
                items: Any = self._many(block)
            except CheckpointWarning:  # As an error, which is about no element.
                raise
            except Exception:
                if len(block) == 1:
                    raise
                items = (self._many([index])[0] for index in block)  # So that the error comes at its own element.
            yield from items


def own_elements(elements: list[Any]) -> Stage:
    """A dataset of elements that an operator has collected. Their content is no part of its identity."""
    return FromSequence(elements, "window")
