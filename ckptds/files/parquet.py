"""read_parquet."""

import reprlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any

from ckptds.core import checks
from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run
from ckptds.core.description import show
from ckptds.core.extras import require_extra
from ckptds.core.layout import Snapshot
from ckptds.core.stage import arg
from ckptds.files.errors import DataError
from ckptds.files.indexed import changed_length
from ckptds.files.paths import for_each
from ckptds.files.sequential import FileCursor, Reader, file_layout
from ckptds.files.storage import Stored, open_stored

_BATCH_ROWS = 1024
_BATCH_BYTES = 2**20


def _columns(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | Set) else (None,)
    if not all(isinstance(each, str) for each in names):
        raise TypeError(f"{name} must be a list of column names, but got {reprlib.repr(value)}")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{name} must name at least one column, and none twice, but got {reprlib.repr(value)}")
    return tuple(map(str, names))


@contextmanager
def _reporting(place: str) -> Iterator[None]:
    """Name the file in pyarrow's errors. Those of our own file objects pass through it, and name it already."""
    arrow = require_extra("pyarrow", "files", "read_parquet")
    try:
        yield
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        ours = isinstance(error, OSError) and (error.filename or str(error).startswith("cannot read "))
        if ours or isinstance(error, MemoryError):
            raise
        reason = str(error).strip()
        raise DataError(f"read_parquet: {place}: it is truncated, damaged or not Parquet ({reason})") from None


def _open_parquet(stored: Stored) -> Any:
    parquet = require_extra("pyarrow.parquet", "files", "read_parquet")
    with _reporting(stored.where):
        # With a buffer, pages are read as they are needed, so that a large row group need not fit in memory.
        return parquet.ParquetFile(
            stored.buffered(), buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
        )


def _group_starts(file: Any) -> list[int]:
    """The first row of each row group, and then the total."""
    groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    return list(accumulate((max(group.num_rows, 0) for group in groups), initial=0))


def _count_rows(path: str) -> int:
    with open_stored(path) as stored:
        return _group_starts(_open_parquet(stored))[-1]


class ReadParquet(Reader):
    """Not indexable, although rows are numbered: a full shuffle would decode a row group for each row."""

    columns: tuple[str, ...] | None = arg(checks.optional(_columns))

    op = "read_parquet"
    layout = file_layout("row")

    @cached_property
    def lengths(self) -> list[int]:
        return for_each(_count_rows, self.paths)

    def measure(self) -> int:
        return sum(self.lengths)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ParquetCursor(self, ctx, state)


class _ParquetCursor(FileCursor[ReadParquet]):
    """Skipping moves `row` alone. Decoding catches up when a row is wanted, from the start of that row's group."""

    _parquet: Any
    _batches: Iterator[Any]

    def enter(self, stored: Stored) -> None:
        self._parquet = _open_parquet(stored)
        self._starts = _group_starts(self._parquet)
        measured = vars(self.stage).get("lengths")
        if measured and measured[self.file] != self._starts[-1]:
            raise changed_length(self.stage, stored.path, self._starts[-1], measured[self.file])
        with _reporting(self.where):
            names = self._parquet.schema_arrow.names
        for name in self.stage.columns or names:
            if (times := names.count(name)) != 1:
                found = "no column" if not times else f"{times} columns"
                raise self.error("schema", f"there is {found} named {name!r}. Choose columns= from {show(names)}.")

    def leave(self) -> None:
        self.row = 0
        self._group = -1
        self._decoded = 0
        """The row after the last batch that was decoded."""
        self._parquet, self._batches = None, iter(())

    def snapshot(self) -> Snapshot:
        return self.file, self.name, self.row, self.stamp

    def seek(self, *counts: int) -> bool:
        (self.row,) = counts
        return self.row <= self._starts[-1]

    def pass_records(self, count: int) -> int:
        count = min(count, self._starts[-1] - self.row)
        self.row += count
        return count

    def records(self) -> Run:
        while self.row < self._starts[-1]:
            first, rows = self.row, self._next_rows()
            while (index := self.row - first) < len(rows):
                self.row += 1
                yield rows[index]

    def _next_rows(self) -> list[dict[str, Any]]:
        """Some rows, from `row` on."""
        group = bisect_right(self._starts, self.row) - 1
        if group != self._group or self.row < self._decoded:
            self._open_group(group)
        with _reporting(f"{self.where}, row {self.row} in row group {group}"):
            for batch in self._batches:
                first, self._decoded = self._decoded, self._decoded + batch.num_rows
                if self._decoded > self.row:
                    rows: list[dict[str, Any]] = batch[self.row - first : self._starts[group + 1] - first].to_pylist()
                    return rows
        raise self.error(f"row {self.row}", f"row group {group} has fewer rows than it claims. The file is damaged.")

    def _open_group(self, group: int) -> None:
        columns, limit = self.stage.columns, self.stage.max_record_bytes
        with _reporting(f"{self.where}, row group {group}"):
            metadata = self._parquet.metadata.row_group(group)
            row_size = max(metadata.total_byte_size // metadata.num_rows, 1)
            if columns and row_size > limit:  # Only then: pyarrow aborts the process on some damaged column metadata.
                chunks = map(metadata.column, range(metadata.num_columns))
                chosen = [chunk.total_uncompressed_size for chunk in chunks if _is_in(chunk.path_in_schema, columns)]
                row_size = max(sum(chosen) // metadata.num_rows, 1)
            batch_size = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_size))
            self._batches = self._parquet.iter_batches(batch_size, [group], columns, use_threads=False)
        if row_size > limit:
            raise self.too_large(f"row {self.row}", f"the average row of row group {group}, of {row_size} bytes,")
        self._group, self._decoded = group, self._starts[group]


def _is_in(path: str, columns: tuple[str, ...]) -> bool:
    return any(path == name or path.startswith(f"{name}.") for name in columns)
