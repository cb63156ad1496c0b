"""read_parquet."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.common.messages import show
from ckptds.errors import DataError
from ckptds.files.csv_types import column_names
from ckptds.files.indexed import changed_length
from ckptds.files.parquet_file import GroupDecoder, ParquetFile
from ckptds.files.parquet_folders import folder_columns, refuse_writers_files
from ckptds.files.parsing import Misfit, Parser, advised
from ckptds.files.sequential import FileCursor, Reader, file_layout
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor
from ckptds.kernel.facts import UNKNOWN, Facts
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import arg
from ckptds.storage.paths import Files
from ckptds.storage.stored import Stored


def _count_rows(files: Files, number: int) -> int:
    with files.open(number) as stored:
        try:
            return ParquetFile(stored).starts[-1]
        except DataError as error:
            raise advised(error) from None


class ReadParquet(Reader):
    """Indexable only on request, although rows are numbered: a full shuffle may decode a row group for each row."""

    columns: tuple[str, ...] | None = arg(checks.optional(column_names))

    op = "read_parquet"
    layout = file_layout("row")

    def validate(self) -> None:
        refuse_writers_files(self.paths)

    @cached_property
    def folder_columns(self) -> dict[str, dict[str, Any]]:
        return folder_columns(self.paths)

    @cached_property
    def lengths(self) -> dict[str, int]:
        files = self.paths
        counts = files.findings.get(self.op, lambda: files.each(lambda number: _count_rows(files, number)))
        return dict(zip(files, counts, strict=True))

    @lazy
    def facts(self) -> Facts:
        def cardinality() -> int:
            return UNKNOWN if self.on_error == "skip" else sum(self.lengths[path] for path in self.paths)

        return Facts(self, cardinality=cardinality)

    def parser(self, stored: Stored) -> "ParquetParser":
        return ParquetParser(self, stored)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _ParquetCursor(self.during(ctx.epoch), ctx, state)


class _ParquetCursor(FileCursor):
    def snapshot(self) -> Snapshot:
        return self.file, self.name, self.parser.offset, self.stamp


class ParquetParser(Parser[ReadParquet]):
    """Skipping moves `offset` alone. Decoding catches up when a row is wanted, from the start of that row's group."""

    _decoder: GroupDecoder | None = None

    def __init__(self, reader: ReadParquet, stored: Stored) -> None:
        super().__init__(reader, stored)
        self._file = ParquetFile(stored)
        self._starts, own = self._file.starts, self._file.names
        measured = vars(reader).get("lengths", {})
        if (expected := measured.get(stored.path, self._starts[-1])) != self._starts[-1]:
            raise changed_length(reader, stored.path, self._starts[-1], expected)
        from_folders = reader.folder_columns.get(stored.path, {})
        names = own + [name for name in from_folders if name not in own]
        self._names, times = reader.columns or names, Counter(names)
        for name in self._names:
            if times[name] != 1:
                found = f"are {times[name]} columns" if times[name] else "is no column"
                raise self.error("schema", f"there {found} named {name!r}. Choose columns= from {show(names)}.", Misfit)
        self._added = {name: value for name, value in from_folders.items() if name in self._names and name not in own}
        self._own = [name for name in self._names if name not in self._added]

    @property
    def passed(self) -> int:
        return self.offset

    def resume(self, offset: int, count: int) -> bool:
        self.offset = offset
        return offset <= self._starts[-1]

    def pass_records(self, count: int) -> int:
        count = min(count, self._starts[-1] - self.offset)
        self.offset += count
        return count

    def records(self) -> Iterator[dict[str, Any]]:
        while self.offset < self._starts[-1]:
            first, rows = self.offset, self._next_rows()
            while (index := self.offset - first) < len(rows):
                self.offset += 1
                yield rows[index]

    def _next_rows(self, only: Sequence[int] | None = None) -> list[dict[str, Any]]:
        """Some rows, from `offset` on, or the first few of `only`, which start there."""
        group = bisect_right(self._starts, self.offset) - 1
        decoder = self._decoder
        if decoder is None or decoder.group != group or self.offset < decoder.decoded:
            self._check_size(group)
            decoder = self._decoder = GroupDecoder(self._file, group, self._own)
        try:
            rows = decoder.rows_from(self.offset, only)
        except DataError:
            if decoder.decoded >= decoder.singly_from:
                raise
            # A batch fails as a whole. Its rows before the damage belong to the stream, however batches were cut.
            self._decoder = GroupDecoder(self._file, group, self._own, singly_from=decoder.decoded)
            rows = self._decoder.rows_from(self.offset, only)
        if self._added:
            rows = [{name: (row if name in row else self._added)[name] for name in self._names} for row in rows]
        return rows

    def _check_size(self, group: int) -> None:
        limit = self.reader.max_record_bytes
        if (size := self._file.average_row(group, self._own, limit)) > limit:
            problem = self.too_large(f"the average row of row group {group}, of {size} bytes,")
            raise self.refused_record(f"row {self.offset}", problem, lambda: self.jump(self._starts[group + 1]))
