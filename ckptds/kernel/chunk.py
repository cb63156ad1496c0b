"""Several elements at once: what `Cursor.read` and `Stage.fetch` return."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias

Keep: TypeAlias = Sequence[int] | None
"""Which elements of a read are wanted: their ascending offsets, as a range or a list, or None for all."""


class Chunk:
    """`size` elements, out of the `span` that were passed. They may not be computed until they are asked for.

    The reader asks once: it iterates over the rows, or calls `columns`. Where there is such a function, it gives
    exactly what stacking the rows would give, in fewer steps, and the rows can still be had after it.
    """

    __slots__ = ("columns", "rows", "size", "span")

    def __init__(self, size: int, rows: Callable[[], Iterable[Any]], columns: Callable[[], Any] | None = None) -> None:
        self.size = self.span = size
        self.rows = rows
        self.columns = columns

    @classmethod
    def of(cls, elements: list[Any], span: int | None = None) -> Chunk:
        chunk = cls(len(elements), elements.__iter__)
        if span is not None:
            chunk.span = span
        return chunk

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows())


def kept_within(keep: Keep, start: int, stop: int) -> Sequence[int]:
    """The offsets from `start` to `stop` that `keep` wants, counted from `start`."""
    if keep is None:
        return range(stop - start)
    if isinstance(keep, range):
        first = keep.start - start
        return range(first if first >= 0 else first % keep.step, min(keep.stop, stop) - start, keep.step)
    return [offset - start for offset in keep[bisect_left(keep, start) : bisect_left(keep, stop)]]


def read_across(first: Chunk, count: int, keep: Keep, read_rest: Callable[[int, Keep], Chunk]) -> Chunk:
    """Complete a read of `count` elements, of which an input that has now ended has given the `first`."""
    rest = read_rest(count - first.span, keep and kept_within(keep, first.span, count))
    chunk = first if not rest.size else Chunk(first.size + rest.size, lambda: chain(first, rest))
    chunk.span = first.span + rest.span
    return chunk
