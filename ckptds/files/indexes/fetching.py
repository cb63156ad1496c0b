"""Reading the records at some indices: one by one, in blocks where they are adjacent, and side by side if remote."""

import os
import threading
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from ckptds.errors import DataError
from ckptds.files.indexes.catalog import Shard, read_exactly
from ckptds.files.indexes.offsets import Offsets
from ckptds.files.indexes.shards import LINE_FEED, CompressedShard, OpenShard, quick_parser
from ckptds.files.sequential import Reader
from ckptds.kernel.stage import Indices
from ckptds.storage.stored import Stored
from ckptds.storage.tasks import side_by_side

_MOST_OPEN = 8192
_BLOCK = 2**20
_LOCKS = 64

Fault = Callable[[DataError, int, int], Any]
"""Given an error, its file and its record, it raises, or returns what takes the record's place."""


class Source(Protocol):
    @property
    def reader(self) -> Reader: ...

    @property
    def shards(self) -> list[Shard]: ...

    def open_file(self, number: int) -> Stored: ...


class Places(NamedTuple):
    files: Indices
    records: Indices
    starts: Indices
    ends: Indices

    def rows(self) -> Iterator[tuple[int, int, int, int]]:
        return zip(*(column.tolist() for column in self), strict=True)


class _OpenShards(dict[int, OpenShard]):
    """By number. One that drops out closes when its last reader lets go of it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        self.descriptors = np.full(len(source.shards), -1)
        """Of the files that are open and will stay so. -1 for the others."""

    def __missing__(self, number: int) -> OpenShard:
        with self._locks[number % _LOCKS]:
            if (found := self.get(number)) is None:
                if len(self) >= _MOST_OPEN:
                    for oldest in list(self)[: _MOST_OPEN // 8]:
                        self.pop(oldest, None)
                source = self._source
                found = self[number] = OpenShard(source.reader, source.shards[number], source.open_file(number))
                if len(self.descriptors) <= _MOST_OPEN and not source.reader.paths.remote:
                    self.descriptors[number] = found.stored.descriptor()
            return found


class Fetcher:
    """What one iterator keeps open for one reader."""

    def __init__(self, source: Source, offsets: Offsets) -> None:
        self.offsets, self._source = offsets, source
        self._open = _OpenShards(source)
        self._remote = source.reader.paths.remote
        self._sizes = np.array([shard.size for shard in source.shards], np.int64)
        self._is_utf8 = np.array([shard.encoding == "utf-8" for shard in source.shards])
        self._is_scattered = np.array([shard.scattered for shard in source.shards])

    def records(self, files: Indices, records: Indices, fault: Fault) -> Iterator[Any]:
        places = Places(files, records, *self.offsets.bounds(files, records))
        starts, ends, reader = places.starts, places.ends, self._source.reader
        plain = (starts > 0) & (starts < ends) & (ends <= self._sizes[files]) & ~self._is_scattered[files]
        plain &= ends - starts <= reader.max_record_bytes
        joined = plain[1:] & plain[:-1] & (files[1:] == files[:-1]) & (starts[1:] == ends[:-1])
        if self._remote or 2 * joined.sum() > len(files):
            return self._in_blocks(places, joined & (starts[1:] // _BLOCK == starts[:-1] // _BLOCK), fault)
        if quick := quick_parser(reader):
            return self._lines(places, plain & self._is_utf8[files] & (records > 0), quick, fault)
        return (self._one(*place, None, fault) for place in places.rows())

    def _one(self, file: int, number: int, start: int, end: int, data: bytes | None, fault: Fault) -> Any:
        shard = self._open[file]
        bounds = self.offsets.pieces(file, start, end) if shard.shard.scattered else (start, end)
        if data is None:
            data = b"" if shard.shard.scattered else shard.bytes_of(start, end)
        try:
            return shard.record(number, bounds, data)
        except DataError as error:
            return fault(error, file, number)

    def _lines(self, places: Places, plain: Indices, quick: Callable[[bytes], Any], fault: Fault) -> Iterator[Any]:
        """The common case of `_one`, spelled out for speed."""
        opened, pread = self._open, os.pread
        sizes = np.where(plain, places.ends - places.starts + 1, 0)
        columns = opened.descriptors[places.files], places.files, places.starts - 1, sizes
        for at, descriptor, file, offset, size in zip(count(), *(column.tolist() for column in columns)):
            record = None
            if size:
                stored = opened[file].stored if descriptor < 0 else None
                try:
                    data = stored.fetch(offset, size) if stored else pread(descriptor, size, offset)
                    if len(data) == size and data[0] == LINE_FEED == data[-1]:
                        record = quick(data)
                except (ValueError, RecursionError, OSError):
                    pass
            if record is None:  # JSON's null goes the long way too.
                record = self._one(file, int(places.records[at]), offset + 1, int(places.ends[at]), None, fault)
            yield record

    def _in_blocks(self, places: Places, joined: Indices, fault: Fault) -> Iterator[Any]:
        rows = list(places.rows())
        firsts = [0, *((~joined).nonzero()[0] + 1).tolist()]
        blocks = [rows[first:last] for first, last in zip(firsts, [*firsts[1:], len(rows)], strict=True)]

        def read(block: list[tuple[int, int, int, int]]) -> bytes:
            (file, _, start, _), end = block[0], block[-1][3]
            shard = self._open[file]
            if len(block) > 1:
                return read_exactly(shard.stored, start - 1, end - start + 1)
            return b"" if shard.shard.scattered else shard.bytes_of(start, end)

        paths, in_order = self._source.reader.paths, bool((np.diff(places.files) >= 0).all())
        waits = self._remote and not all(map(paths.opener.is_copied, np.unique(places.files).tolist()))
        for block, data in zip(blocks, (side_by_side if waits else map)(read, blocks), strict=True):
            file, number, first, _ = block[0]
            if in_order and not number and self._remote:
                self._open.pop(file - 1, None)  # So that the cache may evict it.
            for _, number, start, end in block:
                yield self._one(file, number, start, end, data[start - first : end - first + 1], fault)


class Streamer:
    """What one cursor keeps open for a reader of which some files are compressed."""

    def __init__(self, source: Source, fetcher: Fetcher) -> None:
        self._source, self._fetcher = source, fetcher
        self._number = -1
        self._file: CompressedShard | None = None

    def records(self, files: Indices, records: Indices, fault: Fault) -> Iterator[Any]:
        """For ascending indices."""
        source = self._source
        for part in np.split(np.arange(len(files)), (files[1:] != files[:-1]).nonzero()[0] + 1):
            file = int(files[part[0]])
            if not source.shards[file].compressed:
                yield from self._fetcher.records(files[part], records[part], fault)
                continue
            if self._file is None or file != self._number:
                self.close()
                self._file = CompressedShard(source.reader, source.shards[file], source.open_file(file))
                self._number = file
            bounds = self._fetcher.offsets.bounds(files[part], records[part])
            for _, number, start, end in Places(files[part], records[part], *bounds).rows():
                try:
                    record = self._file.record(number, start, end)
                except DataError as error:
                    record = fault(error, file, number)
                yield record

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
