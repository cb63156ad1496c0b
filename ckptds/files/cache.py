"""`cache(filename)`. The file is a record file whose header describes the pipeline that filled it."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from ckptds.codec.values import pack_value, unpack_value
from ckptds.core.context import Context
from ckptds.core.cursor import END, Cursor, Run, UnaryCursor
from ckptds.core.description import Scope
from ckptds.core.diff import differences
from ckptds.core.indexing import MAX_INDEX
from ckptds.core.layout import Snapshot
from ckptds.core.reading import locate
from ckptds.core.stage import Indices, Role, arg
from ckptds.errors import CorruptBlobError, MismatchError, NotSerializableError
from ckptds.files.indexed import kept_open
from ckptds.files.paths import is_url, path_text, shown
from ckptds.files.saved import open_records
from ckptds.ops.cache import Cache, first_epoch

if TYPE_CHECKING:
    from ckptds.core.records import RecordFile, RecordWriter

_WAY_OUT = "Delete the file to have it filled again, or choose another filename."


def _local_file(name: str, value: Any) -> str:
    path = path_text(name, value)
    if is_url(path):
        raise ValueError(f"{name} must be a local path, but got {shown(path)}. Dataset.save and load do take URLs.")
    if path.endswith("/") or os.path.isdir(path):
        raise ValueError(f"{name} must name a file, but {path} is a folder")
    return os.path.join(os.getcwd(), path)


class FileCache(Cache):
    """It shares the `op` and the snapshots of a cache in memory, so a state moves freely between the two."""

    filename: str = arg(_local_file, Role.RUNNING)

    def portable(self) -> dict[str, Any]:
        raise NotSerializableError(
            f"cannot wrap a cache in {self.filename}, since the file belongs to one machine. "
            "Wrap the dataset before its cache, and add the cache after unwrapping."
        )

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _FileCacheCursor(self, ctx, state)

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        yield from map(kept_open(ctx, self, lambda: self._filled(ctx)).read, indices.tolist())

    def _filled(self, ctx: Context) -> "RecordFile":
        with closing(_FileCacheCursor(self, ctx, None)) as cursor:
            cursor.advance(MAX_INDEX)
        if (records := self.open_if_there(cursor.scope)) is None:
            raise FileNotFoundError(f"cache: {self.filename} was deleted just after it had been filled")
        return records

    def open_if_there(self, scope: Scope) -> "RecordFile | None":
        """The file, if there is one. It must be whole, and must have been filled by the pipeline `scope`."""
        try:
            records = open_records(self.filename)
        except FileNotFoundError:
            return None
        except CorruptBlobError as error:
            raise CorruptBlobError(f"cache found a file that is not a whole cache file ({error}) {_WAY_OUT}") from None
        try:
            if problem := self._mismatch(records, scope):
                raise MismatchError(f"cannot use {self.filename} as a cache: {problem}. {_WAY_OUT}")
        except BaseException:
            records.close()
            raise
        return records

    def _mismatch(self, records: "RecordFile", scope: Scope) -> str | None:
        if type(records.header) is not bytes:
            return "it was written by Dataset.save, for Dataset.load"
        if records.header != scope.packed:
            for difference in differences(locate(Scope(records.header).node, None, ()), scope.node):
                return "another pipeline filled it: " + difference.text.replace("the checkpoint", "the file")
        if 0 <= self.cardinality != len(records):
            return f"it holds {len(records)} elements, but the pipeline has {self.cardinality}"
        return None


class _FileCacheCursor(UnaryCursor[FileCache]):
    """Reads the file if it was there at the start. If not, reads the input and writes a file of its own."""

    _records: "RecordFile | None" = None
    _writer: "RecordWriter | None" = None

    def start(self, state: Snapshot) -> None:
        from ckptds.core.records import RecordWriter

        self.index = 0
        self.scope = Scope(self.stage.input, functions=True)
        self._records = self.stage.open_if_there(self.scope)
        if self._records is None:
            self._writer = RecordWriter(self.stage.filename, self.scope.packed)
            self.input = self.stage.input.open(first_epoch(self.ctx), None)
        if state and self.skip(state) < state:
            raise MismatchError(
                f"cannot restore: cache has {self.index} elements, but the checkpoint had read {state}."
            )

    def run(self) -> Run:
        if (records := self._records) is not None:
            while self.index < len(records):
                element = records.read(self.index)
                self.index += 1
                yield element
        else:
            while (element := self._fill_one()) is not END:
                yield unpack_value(pack_value(element))  # As the file will give it, in every later epoch.

    def snapshot(self) -> Snapshot:
        return self.index

    def skip(self, count: int) -> int:
        start = self.index
        if self._records is not None:
            self.index = min(start + count, len(self._records))
        else:
            while self.index - start < count and self._fill_one() is not END:
                pass
        return self.index - start

    def _fill_one(self) -> Any:
        if self._writer is None:
            return END
        element = next(self.input.elements, END)
        if element is not END:
            try:
                self._writer.append(element)
            except NotSerializableError as error:
                raise NotSerializableError(f"cache cannot write element {self.index} to a file: {error}") from None
            self.index += 1
        if element is END or self.index == self.stage.cardinality:  # A reader that knows the length never asks again.
            if (rival := self.stage.open_if_there(self.scope)) is None:
                self._writer.commit()
            else:
                rival.close()
            self.release()
        return element

    def release(self) -> None:
        super().release()
        if self._records is not None:
            self._records.close()
        if self._writer is not None:
            self._writer.discard()
            self._writer = None
