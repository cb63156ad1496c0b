"""`cache(filename)`. The file is a record file whose header describes the pipeline that filled it."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any

from ckptds.codec.values import pack_value, unpack_value
from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.common.messages import show
from ckptds.common.progress import Progress
from ckptds.errors import CheckpointWarning, CorruptBlobError, MismatchError, NotSerializableError
from ckptds.files.indexed import kept_open
from ckptds.files.saved import open_records
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, UnaryCursor
from ckptds.kernel.description import Scope
from ckptds.kernel.indexing import MAX_INDEX
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Indices, Role, arg, look_at_functions, runs_user_code
from ckptds.kernel.stations import locate
from ckptds.kernel.witness import ROWS, Recorder, digest_rows
from ckptds.ops.cache import Cache, first_epoch
from ckptds.restoring.diff import Severity, differences
from ckptds.storage.paths import is_url, path_text, shown

if TYPE_CHECKING:
    from ckptds.storage.records import RecordFile, RecordWriter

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
    verify: bool = arg(checks.flag, Role.RUNNING, default=True)

    @lazy
    def known(self) -> set[Any]:
        """The digests of the files that this dataset has filled or checked. Its functions are not asked again."""
        return set()

    def portable(self) -> dict[str, Any]:
        raise NotSerializableError(
            f"cannot wrap a cache in {self.filename}, since the file belongs to one machine. "
            "Wrap the dataset before its cache, and add the cache after unwrapping."
        )

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _FileCacheCursor(self, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        def rows() -> Iterator[Any]:
            return map(kept_open(ctx, self, lambda: self._filled(ctx)).read, indices.tolist())

        return Chunk(len(indices), rows)

    def _filled(self, ctx: Context) -> "RecordFile":
        with closing(_FileCacheCursor(self, ctx, None)) as cursor:
            cursor.advance(MAX_INDEX)
        if (records := self.open_if_there(ctx)) is None:
            raise FileNotFoundError(f"cache: {self.filename} was deleted just after it had been filled")
        return records

    def describe_input(self, *, afresh: bool = True) -> Scope:
        if afresh:
            look_at_functions(self.input)
        return Scope(self.input, functions=True)

    def open_if_there(self, ctx: Context, scope: Scope | None = None) -> "RecordFile | None":
        """The file, if there is one. It must be whole, and must have been filled by this pipeline.

        `scope` comes from a cursor that has just read the input itself, so that there is nothing to verify.
        """
        try:
            records = open_records(self.filename)
        except FileNotFoundError:
            return None
        except CorruptBlobError as error:
            raise CorruptBlobError(f"cache found a file that is not a whole cache file ({error}) {_WAY_OUT}") from None
        try:
            known = records.digest in self.known
            if problem := self._mismatch(records, scope or self.describe_input(afresh=not known), known):
                raise MismatchError(f"cannot use {self.filename} as a cache: {problem}. {_WAY_OUT}")
            if self.verify and not (known or scope) and (problem := self._staleness(records, ctx)):
                warnings.warn(
                    f"the cache in {self.filename} is used as it is, but {problem}. A function or the data behind it "
                    f"has changed, or a function is not deterministic. {_WAY_OUT} To skip this check, pass "
                    "verify=False to cache.",
                    CheckpointWarning,
                    stacklevel=2,
                )
            self.known.add(records.digest)
        except BaseException:
            records.close()
            raise
        return records

    def _staleness(self, records: "RecordFile", ctx: Context) -> str | None:
        """Make the first elements again, and say how they differ from the file's, if they do."""
        if not any(map(runs_user_code, self.input.walk())):
            return None
        count = 1 if self.input.facts.batched else ROWS
        try:
            with closing(Recorder().added_to(first_epoch(ctx)).open(self.input)) as cursor:
                made = digest_rows(islice(cursor.elements, count))
        except CheckpointWarning:
            raise
        except Exception as error:
            return f"making its first elements again raised {type(error).__name__}({show(str(error))})"
        same = made == digest_rows(map(records.read, range(min(count, len(records)))))
        return None if same else "the pipeline now makes other first elements"

    def _mismatch(self, records: "RecordFile", scope: Scope, known: bool) -> str | None:
        if type(records.header) is not bytes:
            return "it was written by Dataset.save, for Dataset.load"
        if records.header != scope.packed:
            for difference in differences(locate(Scope(records.header).node, None, ()), scope.node, scope.stages()):
                if not known or difference.severity is not Severity.FUNCTION:
                    return "another pipeline filled it: " + difference.text.replace("the checkpoint", "the file")
        if 0 <= self.facts.cardinality != len(records):
            return f"it holds {len(records)} elements, but the pipeline has {self.facts.cardinality}"
        return None


class _FileCacheCursor(UnaryCursor[FileCache]):
    """Reads the file if it was there at the start. If not, reads the input and writes a file of its own."""

    _records: "RecordFile | None" = None
    _writer: "RecordWriter | None" = None
    _progress: Progress | None = None

    def start(self, state: Snapshot) -> None:
        from ckptds.storage.records import RecordWriter

        self.index = 0
        self._records = self.stage.open_if_there(self.ctx)
        if self._records is None:
            self.scope = self.stage.describe_input()
            self._writer = RecordWriter(self.stage.filename, self.scope.packed)
            self.input = first_epoch(self.ctx).open(self.stage.input, None)
        if state and self.skip(state) < state:
            raise MismatchError(
                f"cannot restore: cache has {self.index} elements, but the checkpoint had read {state}. "
                f"Bring back the data that the run was reading, and delete {self.stage.filename}."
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
        if self._progress is None:
            doing = f"filling {os.path.basename(self.stage.filename)}"
            self._progress = Progress(doing, self.stage.facts.cardinality, "elements")
        began = time.monotonic()
        element = next(self.input.elements, END)
        if element is not END:
            try:
                self._writer.append(element)
            except NotSerializableError as error:
                raise NotSerializableError(f"cache cannot write element {self.index} to a file: {error}") from None
            self.index += 1
            self._progress.advance_since(began)
        if (
            element is END or self.index == self.stage.facts.cardinality
        ):  # A reader that knows the length never asks again.
            if (written := self.stage.open_if_there(self.ctx, self.scope)) is None:  # Another writer may have won.
                self._writer.commit()
                written = self.stage.open_if_there(self.ctx, self.scope)
            if written is not None:
                written.close()
            self.release()
        return element

    def release(self) -> None:
        super().release()
        if self._progress is not None:
            self._progress.close()
        if self._records is not None:
            self._records.close()
        if self._writer is not None:
            self._writer.discard()
            self._writer = None
