"""The snapshot of a stage that may have thousands of inputs, and moves one at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from ckptds.kernel.context import Key
from ckptds.kernel.layout import Snapshot

Entry: TypeAlias = tuple[Key, Snapshot, int | None, int | None]
"""An input, its snapshot, and how many elements and how much measure it has given. None stands for unknown."""

MEASURE_UNIT = 1 << 20
"""Snapshots hold no floats, so they count a measure in units of which this many make 1."""


class Given(NamedTuple):
    elements: int | None
    measure: int | float | None

    @classmethod
    def of(cls, entry: Entry) -> Given:
        _, _, elements, units = entry
        if units is None:
            return cls(elements, None)
        return cls(elements, units / MEASURE_UNIT if units % MEASURE_UNIT else units // MEASURE_UNIT)


class Inputs:
    """Stands for a tuple of `(key, snapshot)` pairs. It is `base` with the first `length` changes of `log`.

    A blob also has the counts and the `note`, which a digest leaves out, as format 1 had neither.
    """

    __slots__ = ("base", "length", "log", "note")

    def __init__(self, base: dict[int, Entry], log: list[tuple[int, Entry]], length: int, note: Any) -> None:
        self.base = base
        self.log = log
        self.length = length
        self.note = note

    @classmethod
    def of(cls, entries: Iterable[Entry], note: Any = None) -> Inputs:
        return cls(dict(enumerate(entries)), [], 0, note)

    def entries(self) -> list[Entry]:
        merged = self.base | dict(self.log[: self.length])
        return [merged[place] for place in sorted(merged)]

    def __iter__(self) -> Iterator[tuple[Key, Snapshot]]:
        return (entry[:2] for entry in self.entries())

    def __reduce__(self) -> tuple[Any, ...]:
        return Inputs.of, (self.entries(), self.note)
