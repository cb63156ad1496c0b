"""Lines of text with byte offsets: what the readers of lines, JSON and CSV share."""

import codecs
import io
import reprlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ckptds.errors import DataError
from ckptds.files.parsing import BadRecord, Misfit, StreamParser
from ckptds.files.sequential import Reader, file_layout
from ckptds.files.streams import Relayed
from ckptds.kernel.stage import arg
from ckptds.storage.stored import Stored

_BOMS = {  # UTF-32 comes first, since its little-endian mark starts with UTF-16's.
    "utf-8": codecs.BOM_UTF8,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}
_WITHOUT_BOM = {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}
_SWAP_LINE_ENDS = bytes.maketrans(b"\r\n", b"\n\r")

BARE_RETURNS = "its lines end in a bare carriage return, as on old Macs. Convert the line ends, as with tr '\\r' '\\n'."


def _encoding(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, but got {reprlib.repr(value)}")
    try:
        encoding = codecs.lookup(value).name.removesuffix("-sig")
        if encoding in _BOMS or encoding in _WITHOUT_BOM or b"a\r\n".decode(encoding, "replace") == "a\r\n":
            return encoding
    except (LookupError, ValueError):
        pass
    raise ValueError(f"{name} must name UTF-8, UTF-16, UTF-32 or an encoding based on ASCII, not {reprlib.repr(value)}")


class TextReader(Reader):
    encoding: str = arg(_encoding)

    layout = file_layout("offset", "line")


T = TypeVar("T", bound=TextReader)


class TextParser(StreamParser[T]):
    encoding: str
    """The open file's, which its byte order mark may have settled."""
    newline: bytes
    read_line: Callable[[], bytes]
    """The next line with its end, cut off a little past the limit. The caller adds it to `offset` and `count`."""
    _swap: bytes | None = None

    def __init__(self, reader: T, stored: Stored) -> None:
        super().__init__(reader, stored)
        self.encoding = _WITHOUT_BOM.get(self.reader.encoding, self.reader.encoding)
        head = self.stream.read(4)
        for encoding, mark in _BOMS.items() if self.encoding in _BOMS else ():
            if head.startswith(mark):
                self.encoding, self.offset = encoding, len(mark)
                break
        self.stream.seek(self.offset)
        self.newline = "\n".encode(self.encoding)
        self.read_line = self._line_reader()
        if self.encoding == "utf-8" and head.count(0) == 2 and b"\0\0" in (head[::2], head[1::2]):
            problem = "it looks like UTF-16. Pass encoding='utf-16-le' or encoding='utf-16-be'."
            raise self.error("line 1", problem, Misfit)

    def _line_reader(self) -> Callable[[], bytes]:
        limit = self.reader.max_record_bytes + 3 * len(self.newline)
        if self.newline == b"\n":
            return partial(self.stream.readline, limit)
        return partial(_read_wide_line, self.stream, self.newline, limit)

    def end_lines_at_returns(self) -> None:
        """A stream finds only line feeds, so the two bytes change places on the way in and again on the way out."""
        self.stream = io.BufferedReader(_Swapped(self.stream))
        read_swapped = self._line_reader()
        self.read_line = lambda: read_swapped().translate(_SWAP_LINE_ENDS)
        self.newline, self._swap = "\r".encode(self.encoding), _SWAP_LINE_ENDS

    def peek_text(self, size: int) -> str:
        """Up to `size` bytes from `offset` on, without moving. Damage is left for reading to find."""
        data = b""
        with suppress(DataError):
            while len(data) < size and (piece := self.stream.read1(size - len(data))):
                data += piece
        self.stream.seek(self.offset)
        return data.decode(self.encoding, "replace")

    def seek_boundary(self, offset: int) -> bool:
        before = offset - len(self.newline)
        if before < 0 or self.stream.seek(before) != before:
            return False
        last = self.stream.read(len(self.newline)).translate(self._swap)
        return last == self.newline or (len(last) == len(self.newline) and not self.stream.peek(1))

    def check_size(self, line: bytes) -> None:
        """For the line just counted, if it is over the limit with its line end."""
        content = line.removesuffix(self.newline).removesuffix("\r".encode(self.encoding))
        if len(content) > self.reader.max_record_bytes:
            raise self.refused_record(f"line {self.count}", self.too_large("the line"), partial(self._pass_rest, line))

    def _pass_rest(self, piece: bytes) -> None:
        while piece and not piece.endswith(self.newline):
            piece = self.read_line()
            self.offset += len(piece)

    def undecodable(self, error: UnicodeError) -> str:
        found = f"byte 0x{error.object[error.start]:02x}" if isinstance(error, UnicodeDecodeError) else "the text"
        return f"{found} is not valid {self.encoding}. Pass the file's encoding, such as encoding='cp1252'."

    def bad_line(self, line: bytes, number: int, problem: str) -> DataError:
        """For a record that ends with `line`. At the very end of a file it may be a sign of truncation."""
        if line.endswith(self.newline):
            return self.error(f"line {number}", problem, BadRecord)
        problem += " The file ends there without a line end, so it may be truncated."
        return self.error(f"line {number}", problem)


class _Swapped(Relayed):
    def take(self, size: int) -> bytes:
        return super().take(size).translate(_SWAP_LINE_ENDS)


def _read_wide_line(stream: io.BufferedReader, newline: bytes, limit: int) -> bytes:
    """`readline` for UTF-16 and UTF-32, in which the byte of a line feed also occurs inside other characters."""
    line = bytearray()
    limit -= limit % len(newline)
    while len(line) < limit and (piece := stream.readline(limit - len(line))):
        line += piece
        line += stream.read(-len(line) % len(newline))
        if line.endswith(newline):
            break
    return bytes(line)
