"""read_lines."""

from collections.abc import Iterator

from ckptds.files.parsing import Misfit
from ckptds.files.text import BARE_RETURNS, TextParser, TextReader
from ckptds.storage.stored import Stored


class ReadLines(TextReader):
    op = "read_lines"

    def parser(self, stored: Stored) -> "LinesParser":
        return LinesParser(self, stored)


class LinesParser(TextParser[ReadLines]):
    def records(self) -> Iterator[str]:
        read_line, encoding, limit = self.read_line, self.encoding, self.reader.max_record_bytes
        is_default = encoding == "utf-8"  # Naming the encoding costs a look-up for every line.
        while line := read_line():
            self.offset += (size := len(line))
            self.count += 1
            if size > limit:
                self.check_size(line)
            try:
                text = line.decode() if is_default else line.decode(encoding)
            except UnicodeError as error:
                raise self.bad_line(line, self.count, self.undecodable(error)) from None
            if self.count == 1 and not text.endswith("\n") and "\r" in text[:-1]:
                raise self.error("line 1", BARE_RETURNS, Misfit)
            yield text.removesuffix("\n").removesuffix("\r")

    def pass_records(self, count: int) -> int:
        read_line, limit = self.read_line, self.reader.max_record_bytes
        passed = 0
        while passed < count and (line := read_line()):
            self.offset += (size := len(line))
            self.count += 1
            passed += 1
            if size > limit:
                self.check_size(line)
        return passed
