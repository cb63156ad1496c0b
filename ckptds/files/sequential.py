"""Reading files one after another, with a position inside the current one."""

import io
import sys
from typing import ClassVar, TypeVar

from ckptds.core import checks
from ckptds.core.cursor import Cursor, Hole, Run, require
from ckptds.core.layout import Kind, Layout, Snapshot
from ckptds.core.stage import Role, Stage, arg
from ckptds.errors import MismatchError
from ckptds.files.compression import open_content
from ckptds.files.errors import DataError
from ckptds.files.paths import base_name
from ckptds.files.source import FileSource
from ckptds.files.storage import Stored, open_stored

_FARTHEST = sys.maxsize // 2
_PIECE = 2**20


def file_layout(*counts: str) -> Layout:
    """`file` counts the files that have ended. `name` and `stamp` are empty while none is open."""
    return {"file": Kind.COUNT, "name": Kind.TEXT, **dict.fromkeys(counts, Kind.COUNT), "stamp": Kind.PLAIN}


def _size_limit(name: str, value: object) -> int:
    return min(int(checks.positive(name, value)), _FARTHEST)


class Reader(FileSource):
    max_record_bytes: int = arg(_size_limit, Role.RUNNING)

    lenient: ClassVar[bool] = False
    """A record that does not parse becomes a `Hole`."""


class ParsingReader(Reader):
    """Can tell where a record ends even if the record is bad."""

    def tolerant(self) -> Stage:
        return self.twin(lenient=True)


R = TypeVar("R", bound=Reader)


class FileCursor(Cursor[R]):
    """Stands just after the last record that has passed, in that record's file.

    The next file is opened only when a record is wanted from it, so reading and skipping leave the same snapshot.
    Subclasses keep their position in fields, never in locals of `records`, so that a short skip needs no new generator.
    """

    stored: Stored | None = None
    where = ""
    """The open file, for messages."""

    def enter(self, stored: Stored) -> None:
        """Read what comes before the first record of a file, and stand there."""
        raise NotImplementedError

    def seek(self, *counts: int) -> bool:
        """After `enter`: go to a snapshot's position, and say whether a record can end there."""
        raise NotImplementedError

    def records(self) -> Run:
        """Yield the rest of the open file."""
        raise NotImplementedError

    def pass_records(self, count: int) -> int:
        """Pass over up to `count` records of the open file without parsing them, and say how many."""
        raise NotImplementedError

    def leave(self) -> None:
        """Let go of what `enter` made, and set the counts to zero."""
        raise NotImplementedError

    def start(self, state: Snapshot) -> None:
        self.leave()
        self.file, self.name, self.stamp = 0, "", b""
        if state is None:
            return
        self.file, name, *counts, stamp = state
        total = len(self.stage.paths)
        if stamp == b"":
            require(self.file in (0, total) and not name and not any(counts), self.stage)
            return
        require(self.file < total and type(stamp) is bytes and max(counts) < _FARTHEST, self.stage)
        stored = self._open()
        if (name, stamp) == (self.name, self.stamp):
            self.enter(stored)
            if self.seek(*counts):
                return
        raise MismatchError(
            f"cannot restore: {self.stage.op} stood inside {name!r}, and {self.where} is not that file as it was then. "
            "Bring back the data that the run was reading, or start a new run."
        )

    def run(self) -> Run:
        while self.stored or self._enter_next():
            yield from self.records()
            self._finish_file()

    def skip(self, count: int) -> int:
        passed = 0
        while self.stored or self._enter_next():
            passed += self.pass_records(count - passed)
            if passed == count:
                break
            self.restart()
            self._finish_file()
        return passed

    def release(self) -> None:
        self.leave()
        if self.stored:
            self.stored.close()
        self.stored = None

    def _open(self) -> Stored:
        stored = self.stored = open_stored(self.stage.paths[self.file])
        self.where, self.name, self.stamp = stored.where, base_name(stored.path), stored.stamp
        return stored

    def _enter_next(self) -> bool:
        if self.file == len(self.stage.paths):
            return False
        self.enter(self._open())
        return True

    def _finish_file(self) -> None:
        self.release()
        self.file, self.name, self.stamp = self.file + 1, "", b""

    def error(self, place: str, problem: str) -> DataError:
        return DataError(f"{self.stage.op}: {self.where}, {place}: {problem}")

    def bad_record(self, place: str, problem: str) -> Hole:
        """For a record that has been passed and does not parse: raise, or return its stand-in."""
        if not self.stage.lenient:
            raise self.error(place, problem) from None
        return Hole(self.error(place, problem))

    def too_large(self, place: str, what: str) -> DataError:
        limit = self.stage.max_record_bytes
        return self.error(place, f"{what} is larger than max_record_bytes={limit}. If that is right, raise the limit.")


class StreamCursor(FileCursor[R]):
    """For formats that are a run of bytes, perhaps compressed. `offset` counts bytes of the content."""

    stream: io.BufferedReader
    offset: int
    count: int
    """Lines or records before `offset`."""

    def enter(self, stored: Stored) -> None:
        self.stream = open_content(stored)

    def leave(self) -> None:
        self.offset = self.count = 0
        if hasattr(self, "stream"):
            self.stream.close()
            del self.stream

    def snapshot(self) -> Snapshot:
        return self.file, self.name, self.offset, self.count, self.stamp

    def seek(self, *counts: int) -> bool:
        offset, count = counts
        if offset < self.offset or not self.count <= count <= offset:
            return False
        self.offset, self.count = offset, count
        return self.seek_boundary(offset)

    def seek_boundary(self, offset: int) -> bool:
        """Move the stream to `offset`, and say whether that lies between records."""
        raise NotImplementedError

    def read_claimed(self, size: int) -> bytes:
        """Up to `size` bytes, where the file itself gave the size: memory is taken only as the bytes arrive."""
        if size <= _PIECE:
            return self.stream.read(size)
        pieces = io.BytesIO()
        while pieces.write(self.stream.read(min(size - pieces.tell(), _PIECE))):
            pass
        return pieces.getvalue()

    def truncated(self, place: str) -> DataError:
        return self.error(place, "the file is truncated. Copy or write it again.")
