"""What a sequential format is: a parser for one open file, and the three kinds of fault that it can report.

A parser knows nothing of datasets, states or `on_error`. It raises:

- `BadRecord`, after which it can go on with the next record;
- `Misfit`, for a file that needs another reader or argument, and is therefore never skipped;
- any other `DataError`, after which the rest of the file cannot be read.
"""

import io
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from ckptds.errors import DataError
from ckptds.storage.compression import open_content
from ckptds.storage.stored import Stored

_PIECE = 2**20


class BadRecord(DataError):
    """The parser stands after the record. Or, if finding its end is costly, it does once `step_over` has run."""

    step_over: Callable[[], object] | None = None


class Misfit(DataError):
    """The file may be sound, but it is not what the reader was told to expect."""


def advised(error: DataError) -> DataError:
    """A parser's error as users see it: with the ways to go on."""
    if isinstance(error, BadRecord):
        advice = 'To drop such records, pass on_error="skip".'
    elif isinstance(error, Misfit):
        advice = "If only this file is at fault, repair or exclude it, and restore with adapt=True."
    else:
        advice = (
            'To drop the rest of this file, pass on_error="skip". Or repair or exclude it, and restore with adapt=True.'
        )
    public = DataError(f"{error} {advice}")
    public.__cause__ = error.__cause__  # This also keeps the parser's own error out of the traceback.
    return public


class ReaderArguments(Protocol):
    """What every parser needs of its reader."""

    @property
    def op(self) -> str: ...

    @property
    def max_record_bytes(self) -> int: ...


S = TypeVar("S", bound=ReaderArguments)


class Parser(Generic[S]):
    """Stands just after the last record that has passed. A subclass's `__init__` reads what precedes the first.

    The position is kept in fields, never in locals of `records`, so that reading and passing can alternate.
    """

    offset = 0
    """Bytes of the content, after decompression; in Parquet, rows."""
    count = 0
    """The lines or records before `offset`, for messages."""
    place = ""
    """What messages say instead, after a jump to where `count` is not known."""

    def __init__(self, reader: S, stored: Stored) -> None:
        self.reader = reader
        self.where = stored.where

    @property
    def passed(self) -> int:
        """The position in a form that outlasts a repair."""
        return self.count

    def records(self) -> Iterator[Any]:
        """Yield the rest of the file."""
        raise NotImplementedError

    def pass_records(self, count: int) -> int:
        """Pass over up to `count` records, without parsing them if the format allows, and say how many."""
        passed = 0
        while passed < count and self.pass_record():
            passed += 1
        return passed

    def pass_record(self) -> bool:
        """The same for one record. A format writes either this or, if it can do better, `pass_records`."""
        raise NotImplementedError

    def resume(self, offset: int, count: int) -> bool:
        """From the start, go to a snapshot's position, and say whether a record can end there."""
        raise NotImplementedError

    def jump(self, offset: int, count: int = 0) -> None:
        """Go to where a record is known to start, in either direction."""
        self.offset, self.count = offset, count

    def offsets(self) -> Iterator[int]:
        """Where each remaining record starts, bad ones included. Afterwards `offset` is at or past the last's end."""
        start = self.offset
        while self.pass_records(1):
            yield start
            start = self.offset

    def record_at(self, offset: int, count: int = 0) -> Any:
        """The record at one of `offsets`."""
        self.jump(offset, count)
        for record in self.records():
            return record
        raise self.truncated(f"offset {offset}")

    def close(self) -> None:
        """Let go of what the parser made. The caller closes the stored file."""

    def error(self, place: str, problem: str, kind: type[DataError] = DataError) -> DataError:
        return kind(f"{self.reader.op}: {self.where}, {self.place or place}: {problem}")

    def truncated(self, place: str) -> DataError:
        return self.error(place, "the file is truncated.")

    def refused_record(self, place: str, problem: str, step_over: Callable[[], object]) -> DataError:
        """For a record that `on_error="skip"` can drop, and `advance` and `ignore_errors` cannot."""
        error = self.error(place, problem, BadRecord)
        assert isinstance(error, BadRecord)
        error.step_over = step_over
        return error

    def too_large(self, what: str) -> str:
        limit = self.reader.max_record_bytes
        return f"{what} is larger than max_record_bytes={limit}. If that is right, raise the limit."


def pass_one(parser: Parser[Any]) -> bool:
    """Pass over the next record, good or bad. False at the end of the file."""
    try:
        return bool(parser.pass_records(1))
    except BadRecord as error:
        if error.step_over:
            error.step_over()
        return True


class StreamParser(Parser[S]):
    """For formats that are a run of bytes, perhaps compressed."""

    def __init__(self, reader: S, stored: Stored) -> None:
        super().__init__(reader, stored)
        self.stream = self.open_stream(stored)

    def open_stream(self, stored: Stored) -> io.BufferedReader:
        return open_content(stored)

    def close(self) -> None:
        self.stream.close()

    def resume(self, offset: int, count: int) -> bool:
        if offset < self.offset or not self.count <= count <= offset:
            return False
        self.offset, self.count = offset, count
        return self.seek_boundary(offset)

    def seek_boundary(self, offset: int) -> bool:
        """Move the stream to `offset`, and say whether that may lie between records."""
        return self.stream.seek(offset) == offset

    def jump(self, offset: int, count: int = 0) -> None:
        super().jump(offset, count)
        self.stream.seek(offset)

    def read_claimed(self, size: int) -> bytes:
        """Up to `size` bytes, where the file itself gave the size: memory is taken only as the bytes arrive."""
        if size <= _PIECE:
            return self.stream.read(size)
        pieces = io.BytesIO()
        while pieces.write(self.stream.read(min(size - pieces.tell(), _PIECE))):
            pass
        return pieces.getvalue()
