"""pandas and Hugging Face tables as sequences of rows. Neither library is imported here."""

import sys
from typing import Any

import msgpack

from ckptds.common.extras import is_a
from ckptds.identity.content import MAX_BYTES, MAX_ITEMS, evenly
from ckptds.identity.data import element_digest

_GAUGED_ROWS = 16
_SAMPLED_ROWS = 1024


class Table:
    """`__getitems__` gives the rows at some positions."""

    block = 256
    """How many rows to fetch at once when they are wanted one by one."""
    shares_objects = True
    """The objects in a row are the table's own."""

    def __getitems__(self, indices: list[int]) -> list[Any]:
        raise NotImplementedError

    def sample(self) -> Any:
        """Plain values that stand for the content, and depend on nothing else."""
        raise NotImplementedError

    def digest(self) -> str:
        return element_digest(self.sample()).hex()


def table_of(obj: Any) -> Table | None:
    if is_a(obj, "pandas", "Series"):
        return _Series(obj)
    if is_a(obj, "pandas", "DataFrame"):
        return _Frame(obj)
    # A subclass with its own `__getitem__` may yield anything, so it is an ordinary sequence.
    if is_a(obj, "datasets", "Dataset") and type(obj).__getitem__ is sys.modules["datasets"].Dataset.__getitem__:
        return _Arrow(obj)
    return None


def why_no_rows(obj: Any) -> str | None:
    """For the objects of these libraries that are easily taken for tables."""
    if is_a(obj, "datasets", "DatasetDict"):
        return f"is a DatasetDict. Choose one of its splits: {', '.join(map(str, obj))}"
    if is_a(obj, "datasets", "IterableDataset"):
        return "is a stream. Use from_stateful, with a function that builds it"
    if is_a(obj, "pandas", "DataFrame") and not obj.columns.is_unique:
        return f"has two columns named {obj.columns[obj.columns.duplicated()][0]!r}. Rename one"
    return None


class _Series(Table):
    def __init__(self, series: Any) -> None:
        self.values = series.array

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self.values[index] for index in indices]

    def sample(self) -> Any:
        values = self.values.take(list(evenly(len(self.values), MAX_ITEMS))).tolist()
        return [str(value) if type(value).__module__.startswith("pandas") else value for value in values]


class _Frame(Table):
    """A row is a dict, so that each value keeps its column's dtype."""

    def __init__(self, frame: Any) -> None:
        self.columns = {name: _Series(column) for name, column in frame.items()}

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [{name: column.values[index] for name, column in self.columns.items()} for index in indices]

    def sample(self) -> Any:
        return {name: column.sample() for name, column in self.columns.items()}


class _Arrow(Table):
    """A `datasets.Dataset`. Its own fingerprint is no use, since it changes with paths and may be random."""

    shares_objects = False

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @property
    def block(self) -> int:  # type: ignore[override]
        if self.dataset.format["type"] == "custom":  # A transform may pad a row to the others that come with it.
            return 1
        return 32

    def __getitems__(self, indices: list[int]) -> list[Any]:
        start, count = indices[0], len(indices)
        is_stretch = indices == list(range(start, start + count))  # A slice is several times quicker than a list.
        columns = self.dataset[slice(start, start + count) if is_stretch else indices]
        if not hasattr(columns, "items") or is_a(columns, "pandas", "DataFrame"):
            raise TypeError(
                f"from_sequence: the format {self.dataset.format['type']!r} gives tables, not rows. "
                "Call with_format(None), or choose a format such as 'numpy' or 'torch'."
            )
        named = dict(columns.items())
        return [{name: column[row] for name, column in named.items()} for row in range(count)]

    def sample(self) -> Any:
        """Rows as they are stored: no image is decoded, and no transform runs."""
        stored, length = self.dataset.with_format("arrow"), len(self.dataset)
        if not length:
            return None
        gauged = stored[list(evenly(length, _GAUGED_ROWS))].to_pylist()
        row_bytes = len(msgpack.packb(gauged, default=repr)) // len(gauged)
        if length <= MAX_ITEMS and length * row_bytes <= MAX_BYTES:
            return stored[:].to_pydict()
        count = min(max(MAX_BYTES // row_bytes, _GAUGED_ROWS), _SAMPLED_ROWS)
        return stored[list(evenly(length, count))].to_pydict()
