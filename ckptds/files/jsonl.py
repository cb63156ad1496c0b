"""read_jsonl."""

from typing import Any

from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run
from ckptds.core.layout import Snapshot
from ckptds.files.text import BARE_RETURNS, TextCursor, TextReader


class ReadJsonl(TextReader):
    op = "read_jsonl"

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _JsonlCursor(self, ctx, state)


class _JsonlCursor(TextCursor[ReadJsonl]):
    def _next_line(self) -> bytes:
        """The next line that is not blank, or b"" at the end."""
        while line := self.read_line():
            self.offset += (size := len(line))
            self.count += 1
            if size > self.stage.max_record_bytes:
                self.check_size(line)
            narrow = line if self.newline == b"\n" else line.decode(self.encoding, "replace").encode()
            if not narrow.isspace():
                break
        return line

    def records(self) -> Run:
        import json

        parse = json.JSONDecoder().decode
        while line := self._next_line():
            try:
                value = parse(line.decode(self.encoding).removeprefix("\ufeff"))  # Files that were joined keep theirs.
            except UnicodeError as error:
                value = self.bad_line(line, self.count, self.undecodable(error))
            except json.JSONDecodeError as error:
                if self.count == 1 and error.doc[: error.pos].endswith("\r"):
                    raise self.error("line 1", BARE_RETURNS) from None
                problem = f"not valid JSON ({error.msg}: column {error.pos + 1}). Each line must hold one whole value."
                value = self.bad_line(line, self.count, problem)
            except (ValueError, RecursionError) as error:
                value = self.bad_record(f"line {self.count}", f"the JSON is past a limit of Python's parser: {error}")
            yield value

    def pass_records(self, count: int) -> int:
        passed = 0
        while passed < count and self._next_line():
            passed += 1
        return passed
