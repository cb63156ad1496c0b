"""The readers that have an index. A position is the number of a record."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from ckptds.common.lazy import lazy
from ckptds.common.messages import escaped, log, show
from ckptds.common.sharing import shared
from ckptds.errors import DataError, NotSerializableError
from ckptds.files.csv import ReadCsv
from ckptds.files.custom import ReadRecords
from ckptds.files.identity import identify_names, start_afresh, tally
from ckptds.files.indexed import kept_open
from ckptds.files.indexes.base import ByIndex
from ckptds.files.indexes.building import arguments_of, is_for
from ckptds.files.indexes.catalog import Catalog, Shard, read_catalog
from ckptds.files.indexes.fetching import Fault, Fetcher, Streamer
from ckptds.files.indexes.offsets import Offsets
from ckptds.files.indexes.pinning import absolute
from ckptds.files.indexes.shards import Misplaced
from ckptds.files.indexes.staleness import open_verified, stale, verify
from ckptds.files.jsonl import ReadJsonl
from ckptds.files.lines import ReadLines
from ckptds.files.parsing import advised
from ckptds.files.sequential import Reader
from ckptds.files.source import FileData
from ckptds.files.tar import ReadTar
from ckptds.files.tfrecord import ReadTfrecord
from ckptds.kernel.chunk import Chunk, Keep
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Failed
from ckptds.kernel.data import Arguments, Comparison
from ckptds.kernel.facts import Facts
from ckptds.kernel.indexing import IndexCursor
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Indices, Role, arg
from ckptds.storage.access import DEFAULT_ACCESS, Access
from ckptds.storage.opening import open_stored
from ckptds.storage.stored import Stored
from ckptds.storage.urls import holds_secret, path_text, shown

_AT_ONCE = 4096


def index_path(name: str, value: Any) -> str:
    return absolute(path_text(name, value))


def load_catalog(index: str, access: Access = DEFAULT_ACCESS) -> Catalog:
    with open_stored(index, access) as stored:
        return read_catalog(stored)


class _IndexData(FileData):
    """Files are known by what the index says of them, once they have been found to fit it."""

    def identify(self, stage: "IndexedReader") -> Arguments:
        stage.examine()
        found = {"elements": stage.count_elements(), "index": True}
        return identify_names(stage.paths) | found | _content(stage.shards, stage.on_error == "skip")

    def compare(self, names: list[str], old: Arguments, new: Arguments, stage: Any) -> Comparison:
        found, skipped = super().compare(names, old, new, stage), old.get("on_error") == "skip"
        has_switched = stage and found.words and skipped != (stage.on_error == "skip")
        if not has_switched or _content(stage.shards, skipped)["content"] != old.get("content"):
            return found
        if skipped:
            words = "counts the bad records that the checkpoint's run left out"
            return Comparison(found.keys, words, 'Pass on_error="skip" as that run did')
        return Comparison(found.keys, "leaves out bad records that the checkpoint's run counted")


def _content(shards: list[Shard], skips: bool) -> Arguments:
    known = [(shard.size, shard.sample, shard.checksum, shard.bad * skips) for shard in shards]
    contents = {"contents": tally(range(len(known)), known)} if known[1:] else {}
    return {"content": xxh3_64_hexdigest(ascii(known).encode()), **contents}


class IndexedReader(ByIndex):
    """It only reads its index, and never builds one: it may have come from a blob."""

    index: str = arg(index_path, Role.RUNNING)

    data = _IndexData()

    def fields(self, *roles: Role) -> dict[str, Any]:
        return super().fields(*roles) | ({"index": shown(self.index)} if Role.RUNNING in roles else {})

    def portable(self) -> dict[str, Any]:
        if holds_secret(self.index):
            raise NotSerializableError(
                f"the address of {shown(self.index)} has a password or a query, and a blob never holds credentials. "
                "Save a plain state, or give the credentials through storage_options."
            )
        return super().portable() | {"index": self.index}

    # What the index says.

    @cached_property
    def catalog(self) -> Catalog:
        """As it was when the dataset was built. A later one is for the next dataset."""
        return load_catalog(self.index, self.paths.access)

    @lazy
    def shards(self) -> list[Shard]:
        catalog, reader = self.catalog, self.reader
        check_fit(catalog, reader, self.index)
        shards, skips = [], self.on_error == "skip"
        for path, number in zip(self.paths, catalog.numbers_of(self.paths), strict=True):
            if number is None:
                raise stale(self.op, self.index, path, "is not in it", "Exclude that file")
            shard = catalog.shards[number]
            if skips and not shard.checked:
                raise stale(
                    self.op, self.index, path, 'has not been checked, which on_error="skip" needs', "Leave that out"
                )
            shards.append(shard)
        return shards

    def examine(self) -> None:
        """Raise if a file has changed, or is damaged and may not be skipped."""
        start_afresh(self.paths)
        key = "index", self.paths, self.paths.access.key, self.catalog.checksum
        shared(key, lambda: verify(self.op, self.index, self.paths, self.shards))
        if self.on_error != "skip" and (damage := next((each.damage for each in self.shards if each.damage), "")):
            raise advised(DataError(escaped(damage)))

    def log_skipped(self) -> None:
        for path, shard in zip(self.paths, self.shards, strict=True) if self.on_error == "skip" else ():
            if shard.bad:
                count, first = len(shard.bad_records), shard.bad_records[0]
                log.warning("skipped bad records in %s: %d, of which the first is record %d", shown(path), count, first)
            if shard.damage:
                log.warning("skipped the rest of a damaged file: %s", escaped(shard.damage))

    @lazy
    def lengths(self) -> list[int]:
        skips = self.on_error == "skip"
        return [shard.records - skips * len(shard.bad_records) for shard in self.shards]

    @lazy
    def skipped_records(self) -> dict[int, Indices]:
        """By the number of their file."""
        shards = enumerate(self.shards) if self.on_error == "skip" else ()
        return {number: shard.bad_records for number, shard in shards if shard.bad}

    @lazy
    def unskipped(self) -> "IndexedReader":
        """The same, with a place for each bad record."""
        return self.over(self.paths).replace(on_error="raise", catalog=self.catalog)

    @lazy
    def _dropped(self) -> Indices:
        """For each record that is skipped, the index of the element that comes in its place."""
        shards = zip(self.shards, self.starts.tolist(), strict=False) if self.on_error == "skip" else ()
        found = [start + each.bad_records - np.arange(len(each.bad_records)) for each, start in shards if each.bad]
        return np.concatenate([np.empty(0, np.int64), *found])

    @lazy
    def _dropped_before(self) -> Indices:
        """For each file, how many records of the earlier ones are skipped."""
        return np.cumsum([0, *(shard.records for shard in self.shards)], dtype=np.int64) - self.starts

    def route(self, indices: Indices) -> tuple[Indices, Indices]:
        """Bad records count in the numbers of a file, as they do without an index."""
        files, records = super().route(indices)
        if len(self._dropped):
            records = records + np.searchsorted(self._dropped, indices, side="right") - self._dropped_before[files]
        return files, records

    @lazy
    def _compressed(self) -> str | None:
        return next((path for path, shard in zip(self.paths, self.shards, strict=True) if shard.compressed), None)

    @lazy
    def facts(self) -> Facts:
        def why_stream() -> str:
            return (
                f"{shown(self._compressed or '')} is compressed, so its index cannot lead into the middle of it "
                "(for that, decompress the files and index them again)"
            )

        indexable = lambda: self._compressed is None  # noqa: E731
        return Facts(self, cardinality=self.count_elements, indexable=indexable, why_stream=why_stream)

    # Reading.

    def open_file(self, number: int) -> Stored:
        return open_verified(self.op, self.index, self.paths, number, self.shards[number])

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return IndexCursor(self, ctx, state) if self.facts.indexable else _StreamCursor(self, ctx, state)

    def read_forward(self, ctx: Context, owner: Hashable, indices: Indices) -> Chunk:
        if self.facts.indexable:
            return self.fetch(ctx, indices)
        streamer = kept_open(ctx, (self, owner), lambda: Streamer(self, self.fetcher(ctx)))
        return Chunk(len(indices), partial(self.rows_from, streamer.records, indices))

    def fetcher(self, ctx: Context) -> Fetcher:
        def lost(file: int) -> DataError:
            return stale(self.op, self.index, self.paths[file], "is no longer in it as it was when this run began")

        def make() -> Fetcher:
            return Fetcher(self, Offsets(self.index, self.paths.access, self.catalog, self.shards, lost))

        return kept_open(ctx, self, make)

    def _rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        return self.rows_from(self.fetcher(ctx).records, indices)

    def rows_from(self, read: Callable[[Indices, Indices, Fault], Iterator[Any]], indices: Indices) -> Iterator[Any]:
        parts = (indices[start : start + _AT_ONCE] for start in range(0, len(indices), _AT_ONCE))
        return chain.from_iterable(read(*self.route(part), self._fault) for part in parts)

    def _fault(self, error: DataError, file: int, record: int) -> Failed:
        if isinstance(error, Misplaced):
            problem = f"does not have record {record} where the index says, so one of the two has changed"
            raise stale(self.op, self.index, self.paths[file], problem) from error.__cause__
        return self.failed(error)


def check_fit(catalog: Catalog, reader: Reader, index: str) -> None:
    if not is_for(catalog, reader):
        was = f"{escaped(catalog.op)} with {show(catalog.arguments)}"
        raise DataError(
            f"{reader.op}: the index {shown(index)} was built for {was}, and this is {reader.op} with "
            f"{show(arguments_of(reader))}. Give index= another path, or build it again with these arguments."
        )


class _StreamCursor(IndexCursor[IndexedReader]):
    """Opens only the files that it reads from."""

    _streamer: Streamer | None = None

    def fetch(self, start: int, stop: int, stride: int = 1) -> Chunk:
        self._streamer = self._streamer or Streamer(self.stage, self.stage.fetcher(self.ctx))
        indices = np.arange(start, stop, stride, dtype=np.int64)
        return Chunk(len(indices), partial(self.stage.rows_from, self._streamer.records, indices))

    def read(self, count: int, keep: Keep = None) -> Chunk:
        return Cursor.read(self, count, keep)

    def release(self) -> None:
        if self._streamer:
            self._streamer.close()


class IndexedLines(IndexedReader):
    plain = ReadLines


class IndexedJsonl(IndexedReader):
    plain = ReadJsonl


class IndexedCsv(IndexedReader):
    plain = ReadCsv


class IndexedTfrecord(IndexedReader):
    plain = ReadTfrecord


class IndexedTar(IndexedReader):
    plain = ReadTar


class IndexedRecords(IndexedReader):
    plain = ReadRecords
