"""read_records: a user's own format, through the mechanism of ours."""

import io
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from ckptds.common import checks
from ckptds.errors import DataError
from ckptds.files.parsing import BadRecord, StreamParser
from ckptds.files.sequential import Reader, file_layout
from ckptds.files.streams import Watched
from ckptds.kernel.stage import Role, arg
from ckptds.storage.compression import compression_of, open_content
from ckptds.storage.stored import Stored

Parse: TypeAlias = Callable[[io.BufferedReader, int], Iterable[tuple[Any, int]]]

_NOT_DAMAGE = (OSError, MemoryError, ImportError, NameError, AttributeError, TypeError, NotImplementedError)
"""What `parse` raises is taken for a fault of the file, unless it points to the machine or to the program."""
_BUFFER_SIZE = 2**16
_END: Any = object()


class ReadRecords(Reader):
    parse: Parse = arg(checks.function, Role.FUNCTION)

    op = "read_records"
    layout = file_layout("offset", "record")

    def parser(self, stored: Stored) -> "CustomParser":
        return CustomParser(self, stored)


class _File(io.BufferedReader):
    """A damaged length must not become an allocation."""

    limit: int

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > self.limit:
            problem = f"a read of {size} bytes is larger than max_record_bytes={self.limit}."
            raise DataError(f"{problem} If that is right, raise the limit.")
        return super().read(size)

    def close(self) -> None:
        """It is the parser's to close. An `io.TextIOWrapper` that `parse` has dropped would close it too."""


class CustomParser(StreamParser[ReadRecords]):
    _pairs: Iterator[Any] | None = None

    def open_stream(self, stored: Stored) -> io.BufferedReader:
        # A zip file, which our own formats refuse, may be just what `parse` expects.
        self._watched = Watched(open_content(stored) if compression_of(stored) else stored.buffered())
        self._watched.name = stored.where
        file = _File(self._watched, _BUFFER_SIZE)
        file.limit = self.reader.max_record_bytes
        return file

    def jump(self, offset: int, count: int = 0) -> None:
        self._stop()
        super().jump(offset, count)

    def close(self) -> None:
        self._stop()
        self._watched.close()

    def _stop(self) -> None:
        pairs, self._pairs = self._pairs, None
        if hasattr(pairs, "close"):
            pairs.close()  # type: ignore[union-attr]

    @property
    def _place(self) -> str:
        return f"record {self.count} at offset {self.offset}"

    def _next_pair(self) -> Any:
        try:
            if self._pairs is None:
                self._pairs = iter(self.reader.parse(self.stream, self.offset))
            pair = next(self._pairs, _END)
        except Exception as error:
            if self._watched.failure:
                raise self._watched.failure from None
            if isinstance(error, _NOT_DAMAGE):
                error.add_note(f"ckptds: raised by the parse function of read_records, in {self.where}, {self._place}")
                raise
            cause = str(error) if isinstance(error, DataError) else f"parse raised {error!r}"
            raise self.error(self._place, f"{cause.removesuffix('.')}.") from error
        if self._watched.failure:
            raise self._watched.failure
        return pair

    def _checked(self, pair: Any) -> tuple[Any, int]:
        try:
            record, end = pair if isinstance(pair, tuple | list) else ()
            end = operator.index(end)
        except (TypeError, ValueError):
            raise TypeError(
                f"read_records: parse must yield (record, next_offset), but yielded {reprlib.repr(pair)}"
            ) from None
        if end <= self.offset:
            raise ValueError(
                f"read_records: {self.where}, {self._place}: parse gave next_offset={end}, but each record must end "
                "after the one before, or a restore could not find it. Count from the start of the file. "
                "Yield records that share a block as one list, and follow with flat_map(Dataset.from_sequence)."
            )
        if end > self.stream.tell() and not self.stream.peek(1):
            raise self.truncated(self._place)
        return record, end

    def _next_record(self, *, checked: bool) -> Any:
        if (pair := self._next_pair()) is _END:
            return _END
        record, end = self._checked(pair)
        bad = checked and isinstance(record, DataError)
        error = self.error(self._place, f"{str(record).removesuffix('.')}.", BadRecord) if bad else None
        self.offset, self.count = end, self.count + 1
        if error:
            raise error
        return record

    def records(self) -> Iterator[Any]:
        while (record := self._next_record(checked=True)) is not _END:
            yield record

    def pass_record(self) -> bool:
        return self._next_record(checked=False) is not _END
