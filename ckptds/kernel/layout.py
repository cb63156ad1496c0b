"""How an operator declares the shape of its snapshots, so that blobs can be checked and read without the dataset.

A layout maps field names to kinds, or to nested layouts. A snapshot is a tuple with one item for each field, or the
bare item if there is one field. An operator without a layout keeps nothing: its snapshot is its input's.
`None` in place of any snapshot means "not started".
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, TypeAlias, Union

Snapshot: TypeAlias = Any

FINISHED = True
"""Stands in for the snapshot of an input that has ended and been closed."""


class Kind(Enum):
    COUNT = auto()
    """An int that is not negative."""
    PASSES = auto()
    """A count of passes begun over the input; the last one is the input's epoch."""
    TEXT = auto()
    """A str, shown to people."""
    PLAIN = auto()
    """Nested tuples of None, bools, ints, strs and bytes, which the cursor checks itself."""
    VALUE = auto()
    """A user's value, as a `Frozen`."""
    FOREIGN = auto()
    """Another library's state, as a `Foreign`."""
    INPUT = auto()
    """The snapshot of the only input."""
    HELD = auto()
    """The only input, as a `Held` that can bring back elements already read from it."""
    INPUTS = auto()
    """A `(key, snapshot or FINISHED)` pair for each input that has started."""
    COUNTED_INPUTS = auto()
    """The same as an `Inputs`, which also counts what each input has given."""
    CURRENT = auto()
    """One `(key, snapshot)` pair. The inputs before it have ended, and those after it have not started."""
    INNERS = auto()
    """Slots for inner datasets: each is None or `(index, scope, snapshot)`."""
    PARTS = auto()
    """The parts of a partitioned dataset, as `Parts`."""


Layout: TypeAlias = Mapping[str, Union[Kind, "Layout"]]
