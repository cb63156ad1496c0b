"""read_lines."""

from typing import Any

from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run
from ckptds.core.layout import Snapshot
from ckptds.files.text import BARE_RETURNS, TextCursor, TextReader


class ReadLines(TextReader):
    op = "read_lines"

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _LinesCursor(self, ctx, state)


class _LinesCursor(TextCursor[ReadLines]):
    def records(self) -> Run:
        read_line, encoding, limit = self.read_line, self.encoding, self.stage.max_record_bytes
        is_default = encoding == "utf-8"  # Naming the encoding costs a look-up for every line.
        while line := read_line():
            self.offset += (size := len(line))
            self.count += 1
            if size > limit:
                self.check_size(line)
            try:
                text = line.decode() if is_default else line.decode(encoding)
            except UnicodeError as error:
                yield self.bad_line(line, self.count, self.undecodable(error))
                continue
            if self.count == 1 and not text.endswith("\n") and "\r" in text[:-1]:
                raise self.error("line 1", BARE_RETURNS)
            yield text.removesuffix("\n").removesuffix("\r")

    def pass_records(self, count: int) -> int:
        read_line, limit = self.read_line, self.stage.max_record_bytes
        passed = 0
        while passed < count and (line := read_line()):
            self.offset += (size := len(line))
            self.count += 1
            passed += 1
            if size > limit:
                self.check_size(line)
        return passed
