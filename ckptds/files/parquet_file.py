"""One Parquet file through pyarrow: its footer, and the rows of a row group in batches of bounded size."""

import io
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

from ckptds.common.extras import require_extra
from ckptds.errors import DataError
from ckptds.files.parquet_values import decoded_size, rows_of, unwrapped
from ckptds.files.streams import Watched
from ckptds.storage.stored import Stored

_BATCH_BYTES = 2**20
_FEWEST_ROWS, _MOST_ROWS = 64, 1024
_GROWTH = 8
_WORST_BATCH_BYTES = 2**26


class ParquetFile:
    def __init__(self, stored: Stored) -> None:
        self._where, self._watched = stored.where, Watched(stored.buffered())
        # With a buffer, pages are read as they are needed, so that a large row group need not fit in memory.
        self.open_again = partial(
            require_extra("pyarrow.parquet", "files", "read_parquet").ParquetFile,
            io.BufferedReader(self._watched),
            buffer_size=_BATCH_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        with self.reporting(""):
            self.arrow = self.open_again()
            self.metadata = self.arrow.metadata
            groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
            self.starts = list(accumulate((max(group.num_rows, 0) for group in groups), initial=0))
            """The first row of each row group, and then the total."""
            self.names: list[str] = self.arrow.schema_arrow.names
            self.tops: list[str] = [path[0] for path in self.arrow.reader.column_paths]
            """For each leaf of the schema, the column that it belongs to."""
            leaves = list(zip(self.tops, map(self.arrow.schema.column, range(len(self.tops))), strict=True))
            self.int96 = {name for name, leaf in leaves if leaf.physical_type == "INT96"}
            self.texts = {name for name, leaf in leaves if leaf.physical_type.endswith("BYTE_ARRAY")}
            self.lists = {name for name, leaf in leaves if leaf.max_repetition_level}
            self.has_dictionaries = any(hasattr(field.type, "index_type") for field in self.arrow.schema_arrow)

    @contextmanager
    def reporting(self, place: str) -> Iterator[None]:
        """pyarrow raises `OSError` for damage too, so only the stream knows whether a read has failed."""
        try:
            yield
        except (
            require_extra("pyarrow", "files", "read_parquet").ArrowException,
            OSError,
            ValueError,
            OverflowError,
        ) as error:
            if self._watched.failure or isinstance(error, MemoryError):
                raise self._watched.failure or error from None
            problem = f"it is truncated, damaged or not Parquet ({str(error).strip()})."
            raise DataError(f"read_parquet: {self._where}{place}: {problem}") from None

    def average_row(self, group: int, columns: Sequence[str], limit: int) -> int:
        """The stored bytes of a row: of `columns` alone if that matters to `limit`."""
        with self.reporting(f", row group {group}"):
            metadata = self.metadata.row_group(group)
            size: int = metadata.total_byte_size // metadata.num_rows
            # Only then: pyarrow aborts the process on some damaged column metadata.
            if size > limit and len(columns) < len(self.names):
                chosen = [i for i, name in enumerate(self.tops) if name in columns]
                size = sum(metadata.column(i).total_uncompressed_size for i in chosen) // metadata.num_rows
            return size


class GroupDecoder:
    """Goes through one row group. Dictionaries and runs make rows far larger than they are stored, so a batch starts
    small, and grows while the rows turn out small. From row `singly_from` on it is one row.
    """

    def __init__(self, file: ParquetFile, group: int, columns: list[str], singly_from: int | None = None) -> None:
        self._file, self.group = file, group
        self.decoded, self._end = file.starts[group : group + 2]
        """The row after the last batch."""
        self.singly_from = self._end if singly_from is None else singly_from
        with file.reporting(f", row group {group}"):
            # No value is larger than its row group, which bounds a batch even if large rows follow small ones.
            worst_row = max(file.metadata.row_group(group).total_byte_size, 1)
            self._most = min(max(_WORST_BATCH_BYTES // worst_row, _FEWEST_ROWS), _MOST_ROWS)
            if not file.lists.isdisjoint(columns):
                self._size = 1
            elif not file.texts.isdisjoint(columns):
                self._size = min(4 * _BATCH_BYTES // worst_row, self._most)
            else:
                self._size, self._most = _FEWEST_ROWS, _MOST_ROWS
            self._sources = [_Batches(file.arrow, file.tops, group, columns)]
            if int96 := [name for name in columns if name in file.int96]:
                coarse = file.open_again(metadata=file.metadata, coerce_int96_timestamp_unit="us")
                self._sources.append(_Batches(coarse, file.tops, group, int96))

    def rows_from(self, row: int, only: Sequence[int] | None = None) -> list[dict[str, Any]]:
        """Some rows, of which the first is `row`. That must not be before `decoded`. `only` ascends from it."""
        with self._file.reporting(f", row {row} in row group {self.group}"):
            while True:
                first, size = self.decoded, max(min(self._size, self.singly_from - self.decoded), 1)
                batches = [source.next(size) for source in self._sources]
                count = batches[0].num_rows
                taken = decoded_size(batches[0]) if self._file.has_dictionaries else batches[0].get_total_buffer_size()
                fitting = _BATCH_BYTES * count // max(taken, 1)
                self._size = min(_GROWTH * size, self._most, fitting)
                if first + count > row:
                    if first < row or first + count > self._end:
                        batches = [batch[row - first : self._end - first] for batch in batches]
                    picked = (
                        None if only is None else [n - row for n in only[: bisect_left(only, row + len(batches[0]))]]
                    )
                    rows, *coarse = (_converted(batch, picked) for batch in batches)
                    self.decoded += count
                    return list(map(unwrapped, rows, *coarse)) if coarse else rows
                self.decoded += count


def _converted(batch: Any, picked: list[int] | None) -> list[dict[str, Any]]:
    return rows_of(batch) if picked is None else [rows_of(batch[row : row + 1])[0] for row in picked]


class _Batches:
    def __init__(self, file: Any, tops: list[str], group: int, columns: list[str]) -> None:
        self._reader = file.reader
        # By number, since pyarrow would take the name "a.b" to mean a field of "a" too.
        chosen = {name: rank for rank, name in enumerate(columns)}
        leaves = sorted((i for i, name in enumerate(tops) if name in chosen), key=lambda i: chosen[tops[i]])
        self._batches = file.reader.iter_batches(1, row_groups=[group], column_indices=leaves, use_threads=False)

    def next(self, size: int) -> Any:
        self._reader.set_batch_size(size)
        if (batch := next(self._batches, None)) is None or not batch.num_rows:
            raise ValueError("the row group has fewer rows than it claims")
        return batch
