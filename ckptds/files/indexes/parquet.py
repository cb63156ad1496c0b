"""read_parquet(index=True). The footers say which row group has a row, and that is decoded from its start."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, Self

from ckptds.common.lazy import lazy
from ckptds.errors import DataError
from ckptds.files import skipping
from ckptds.files.changes.by_index import OldList
from ckptds.files.indexed import changed_length, kept_open
from ckptds.files.indexes.base import ByIndex
from ckptds.files.parquet import ParquetParser, ReadParquet
from ckptds.files.parquet_file import ParquetFile
from ckptds.files.parquet_folders import folder_columns
from ckptds.files.parsing import BadRecord, Misfit, advised
from ckptds.files.source import FileData
from ckptds.kernel.context import Context
from ckptds.kernel.data import Arguments
from ckptds.kernel.stage import Indices, Role
from ckptds.plans.old_files.routes import Clock, Listed
from ckptds.storage.paths import Files
from ckptds.storage.tasks import side_by_side

_MOST_OPEN = 64
_MOST_ROWS, _MOST_BYTES = 4096, 2**26
"""Of rows that are wanted in any order, this many are sorted, so that they share the decoding of their row groups."""
_REMOTE_FILES_AT_ONCE = 8


class _Rows(ParquetParser):
    """For one thread at a time. A row that cannot be read comes as its error."""

    _following: Iterator[dict[str, Any]] | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    def size_near(self, row: int) -> int:
        with suppress(DataError):
            return self._file.average_row(bisect_right(self._starts, row) - 1, self._own, self.reader.max_record_bytes)
        return 0

    def following(self, row: int) -> Any:
        """For rows that mostly ascend."""
        records = self._following if self._following and row >= self.offset else self.records()
        self.offset, self._following = row, None
        try:
            found = next(records)
        except DataError as error:
            self._decoder = None
            return BadRecord(*error.args)
        self._following = records
        return found

    def picked(self, rows: list[int]) -> list[Any]:
        """For rows in ascending order. Those between them are decoded, but not converted."""
        found: list[Any] = []
        while len(found) < len(rows):
            self.offset = rows[len(found)]
            try:
                found += self._next_rows(rows[len(found) :])
            except DataError as error:
                self._decoder = None
                found.append(BadRecord(*error.args))
        self._decoder = self._following = None
        return found


class _ParquetData(FileData):
    def identify(self, stage: Any) -> Arguments:
        return super().identify(stage) | {"index": True}


class IndexedParquet(ByIndex):
    plain = ReadParquet
    data = _ParquetData()

    table: Files | None = None
    """The files whose folders decide the columns and their types, if not `paths`: in an old pass, the old list."""

    def validate(self) -> None:
        _ = self.reader

    def during(self, epoch: Clock) -> Listed:
        if not (files := self.old_list(epoch)):
            return self
        return OldList(self.replace(table=self.paths.over(file.path for file in files)), files)

    def over(self, paths: Iterable[str]) -> Self:
        return super().over(paths).replace(table=self.table)

    @lazy
    def _parsing(self) -> ReadParquet:
        assert isinstance(self.reader, ReadParquet)
        return self.reader.replace(folder_columns=folder_columns(self.table)) if self.table else self.reader

    def fields(self, *roles: Role) -> dict[str, Any]:
        return super().fields(*roles) | ({"index": True} if Role.RUNNING in roles else {})

    @lazy
    def lengths(self) -> list[int]:
        found = self.paths.findings.get("footers", lambda: self.paths.each(self._count_rows))
        for number, error in enumerate((each for each in found if isinstance(each, DataError)), 1):
            if self.on_error != "skip":
                raise advised(error)
            skipping.log_damaged_file(number, error)
        return [0 if isinstance(each, DataError) else each for each in found]

    def _count_rows(self, number: int) -> int | DataError:
        with self.paths.open(number) as stored:
            try:
                return ParquetFile(stored).starts[-1]
            except DataError as error:
                return error

    def open_file(self, number: int) -> _Rows:
        try:
            file = _Rows(self._parsing, self.paths.open(number))
        except DataError as error:  # The length is fixed by now, so skipping is no way out.
            raise advised(Misfit(*error.args)) from None
        if len(file) != self.lengths[number]:
            raise changed_length(self, self.paths[number], len(file), self.lengths[number])
        return file

    def _rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        places = list(zip(*(part.tolist() for part in self.route(indices)), strict=True))
        idle = kept_open(ctx, self, _Idle)
        ascending = bool((indices[1:] > indices[:-1]).all())
        for row in (self._in_order if ascending else self._in_any_order)(idle, places):
            yield self.failed(row) if isinstance(row, DataError) else row

    def _take(self, idle: "_Idle", number: int) -> _Rows:
        file = idle.pop(number, None)
        return self.open_file(number) if file is None else file

    def _in_order(self, idle: "_Idle", places: list[tuple[int, int]]) -> Iterator[Any]:
        for number, group in groupby(places, itemgetter(0)):
            file = self._take(idle, number)
            idle.pop(number - 1, None)
            for _, row in group:
                found = file.following(row)
                try:
                    yield found
                except GeneratorExit:  # A cursor that skips comes back for more.
                    idle.put(number, file)
                    raise
            idle.put(number, file)

    def _in_any_order(self, idle: "_Idle", places: list[tuple[int, int]]) -> Iterator[Any]:
        while places:
            file = self._take(idle, places[0][0])
            count = max(min(_MOST_BYTES // (file.size_near(places[0][1]) or 1), _MOST_ROWS), 1)
            idle.put(places[0][0], file)
            block, places = places[:count], places[count:]
            order = sorted(range(len(block)), key=block.__getitem__)
            groups = [list(group) for _, group in groupby((block[at] for at in order), itemgetter(0))]
            each = partial(side_by_side, at_once=_REMOTE_FILES_AT_ONCE) if self.paths.remote else map
            rows = [row for picked in each(partial(self._pick, idle), groups) for row in picked]
            found = dict(zip(order, rows, strict=True))
            yield from map(found.pop, range(len(block)))

    def _pick(self, idle: "_Idle", places: list[tuple[int, int]]) -> list[Any]:
        file = self._take(idle, places[0][0])
        found = file.picked([row for _, row in places])
        idle.put(places[0][0], file)
        return found


class _Idle(OrderedDict[int, _Rows]):
    """Open files that no thread is using."""

    def put(self, number: int, file: _Rows) -> None:
        self[number] = file
        if len(self) > _MOST_OPEN:
            with suppress(KeyError):
                self.popitem(last=False)
