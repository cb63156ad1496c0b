"""Lines of text with byte offsets: what read_lines, read_jsonl and read_csv share."""

import codecs
import io
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ckptds.core.cursor import Hole
from ckptds.core.stage import arg
from ckptds.files.sequential import ParsingReader, StreamCursor, file_layout
from ckptds.files.storage import Stored

_BOMS = {  # UTF-32 comes first, since its little-endian mark starts with UTF-16's.
    "utf-8": codecs.BOM_UTF8,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}
_WITHOUT_BOM = {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}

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


class TextReader(ParsingReader):
    encoding: str = arg(_encoding)

    layout = file_layout("offset", "line")


T = TypeVar("T", bound=TextReader)


class TextCursor(StreamCursor[T]):
    encoding: str
    """The open file's, which its byte order mark may have settled."""
    newline: bytes
    read_line: Callable[[], bytes]
    """The next line with its end, cut off a little past the limit. The caller adds it to `offset` and `count`."""

    def enter(self, stored: Stored) -> None:
        super().enter(stored)
        self.encoding = _WITHOUT_BOM.get(self.stage.encoding, self.stage.encoding)
        head = self.stream.read(4)
        for encoding, mark in _BOMS.items() if self.encoding in _BOMS else ():
            if head.startswith(mark):
                self.encoding, self.offset = encoding, len(mark)
                break
        self.stream.seek(self.offset)
        self.newline = "\n".encode(self.encoding)
        limit = self.stage.max_record_bytes + 3 * len(self.newline)
        if self.newline == b"\n":
            self.read_line = partial(self.stream.readline, limit)
        else:
            self.read_line = partial(_read_wide_line, self.stream, self.newline, limit)
        if self.encoding == "utf-8" and head.count(0) == 2 and b"\0\0" in (head[::2], head[1::2]):
            raise self.error("line 1", "it looks like UTF-16. Pass encoding='utf-16-le' or encoding='utf-16-be'.")

    def seek_boundary(self, offset: int) -> bool:
        before = offset - len(self.newline)
        if before < 0 or self.stream.seek(before) != before:
            return False
        last = self.stream.read(len(self.newline))
        return last == self.newline or (len(last) == len(self.newline) and not self.stream.peek(1))

    def check_size(self, line: bytes) -> None:
        """For the line just counted, if it is over the limit with its line end."""
        content = line.removesuffix(self.newline).removesuffix("\r".encode(self.encoding))
        if len(content) > self.stage.max_record_bytes:
            raise self.too_large(f"line {self.count}", "the line")

    def undecodable(self, error: UnicodeError) -> str:
        found = f"byte 0x{error.object[error.start]:02x}" if isinstance(error, UnicodeDecodeError) else "the text"
        return f"{found} is not valid {self.encoding}. Pass the file's encoding, such as encoding='cp1252'."

    def bad_line(self, line: bytes, number: int, problem: str) -> Hole:
        """`bad_record` for a record that ends with `line`. At the very end of a file it may be a sign of truncation."""
        if not line.endswith(self.newline):
            raise self.error(
                f"line {number}", f"{problem} The file ends there without a line end, so it may be truncated."
            ) from None
        return self.bad_record(f"line {number}", problem)


def _read_wide_line(stream: io.BufferedReader, newline: bytes, limit: int) -> bytes:
    """`readline` for UTF-16 and UTF-32, in which the byte of a line feed also occurs inside other characters."""
    line = bytearray()
    while len(line) < limit and (piece := stream.readline(limit - len(line))):
        line += piece
        line += stream.read(-len(line) % len(newline))
        if line.endswith(newline):
            break
    return bytes(line)
