"""One open data file, and its record between two offsets."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ckptds.errors import DataError
from ckptds.files.indexes.archives import ArchiveParser
from ckptds.files.indexes.catalog import Shard, read_exactly
from ckptds.files.indexes.scanning import parser_for
from ckptds.files.jsonl import ReadJsonl, line_parser
from ckptds.files.lines import ReadLines
from ckptds.files.parsing import BadRecord, Misfit, StreamParser
from ckptds.files.sequential import Reader
from ckptds.files.text import TextParser
from ckptds.storage.stored import Stored

LINE_FEED = 10
_FARTHEST = 2**62
_MOST_PASSED = 4096
_NOTHING: Any = object()


class Misplaced(DataError):
    """The bytes between two offsets are not exactly one record."""


def quick_parser(reader: Reader) -> Callable[[bytes], Any] | None:
    """For one line of UTF-8 with a line feed on either side. What it refuses is left to the format's parser."""
    return line_parser() if isinstance(reader, ReadJsonl) else _line if isinstance(reader, ReadLines) else None


def _line(data: bytes) -> str:
    text = data[1:-1].decode()
    if "\n" in text:
        raise ValueError
    return text.removesuffix("\r")


class _Window(Stored):
    """A file, of which some bytes are at hand. Closing it leaves the file open."""

    longest_step = 2**16

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored.path)
        self._stored, self.size, self.head = stored, stored.size, stored.head
        self.start, self.data = 0, b""

    def fetch(self, offset: int, count: int) -> bytes:
        if 0 <= (at := offset - self.start) < len(self.data):
            return self.data[at : at + count]
        return read_exactly(self._stored, offset, count)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """It stops where the bytes at hand do, so that a buffer fetches nothing that is not asked for."""
        data = self.fetch(offset, min(len(buffer), self.size - offset)) if offset < self.size else b""
        buffer[: len(data)] = data
        return len(data)


class OpenShard:
    """For any number of threads."""

    def __init__(self, reader: Reader, shard: Shard, stored: Stored) -> None:
        self.reader, self.shard, self.stored = reader, shard, stored
        self._quick = quick_parser(reader) if shard.encoding == "utf-8" else None
        self._lock = threading.Lock()
        self._parser: StreamParser[Any] | None = None

    def bytes_of(self, start: int, end: int) -> bytes:
        """With the byte before, or a line feed at the file's start. Nothing if the record would be refused."""
        if not 0 <= start < end <= self.stored.size or end - start > self.reader.max_record_bytes:
            return b""
        return read_exactly(self.stored, start - 1, end - start + 1) if start else b"\n" + self.stored.read(0, end)

    def record(self, number: int, bounds: Sequence[int], data: bytes) -> Any:
        """`bounds` are where the record starts and ends, or each piece of it. `data` is from `bytes_of`, or empty."""
        if self._quick and data and data[0] == LINE_FEED == data[-1] and (number or not bounds[0]):
            with suppress(ValueError, RecursionError):
                return self._quick(data)
        if not all(0 <= start < end <= self.stored.size for start, end in zip(bounds[::2], bounds[1::2], strict=True)):
            raise Misplaced
        with self._lock:
            if self._parser is None:
                self._window = _Window(self.stored)
                self._parser = parser_for(self.reader, self._window)
                self._first = self._parser.offset
            self._window.start, self._window.data = bounds[0] - 1, data
            try:
                return self._parsed(self._parser, number, bounds, data)
            finally:
                self._window.data = b""

    def _parsed(self, parser: StreamParser[Any], number: int, bounds: Sequence[int], data: bytes) -> Any:
        start = bounds[0]
        if not number and start != self._first:
            raise Misplaced
        if number and data and isinstance(parser, TextParser) and data[0] != parser.newline[-1]:
            raise Misplaced
        if isinstance(parser, ArchiveParser):
            return _exactly(parser, bounds[-1], lambda: parser.sample_in(bounds) or _NOTHING)
        count = _count_before(parser, self.shard, number, start)
        return _exactly(parser, bounds[-1], lambda: parser.record_at(start, count))


class CompressedShard:
    """For one cursor, which goes forwards. It reads through the records that it passes."""

    def __init__(self, reader: Reader, shard: Shard, stored: Stored) -> None:
        self.shard, self.stored = shard, stored
        self._parser = parser_for(reader, stored)
        self._records: Iterator[Any] | None = None
        self._next = 0

    def record(self, number: int, start: int, end: int) -> Any:
        parser = self._parser
        if not 0 <= start < end < _FARTHEST:
            raise Misplaced
        if parser.offset != start and 0 < number - self._next <= _MOST_PASSED:
            with suppress(DataError):  # Jumping could mean going back into what the parser has read ahead.
                parser.pass_records(number - self._next)
        count = _count_before(parser, self.shard, number, start)
        if parser.offset != start:
            parser.jump(start, count)
            self._records = None
        records, self._records = self._records or parser.records(), None
        self._next = number + 1
        record = _exactly(parser, end, lambda: next(records, _NOTHING))
        self._records = records
        return record

    def close(self) -> None:
        self._parser.close()
        self.stored.close()


def _count_before(parser: StreamParser[Any], shard: Shard, number: int, start: int) -> int:
    """The parser's `count` at a record. Where lines are not known, its messages are given another place."""
    if shard.first_line:
        return shard.first_line - 1 + number
    if shard.encoding:
        parser.place = f"record {number} at offset {start}"
    return number


def _exactly(parser: StreamParser[Any], end: int, parse: Callable[[], Any]) -> Any:
    """What `parse` gives or raises, if that was about the bytes up to `end`."""
    try:
        record = parse()
    except Misfit:
        raise
    except DataError as error:
        if isinstance(error, BadRecord) and error.step_over:
            error.step_over()
        if parser.offset != end:
            raise Misplaced from error
        raise BadRecord(*error.args) from error.__cause__
    if record is _NOTHING or parser.offset != end:
        raise Misplaced
    return record
