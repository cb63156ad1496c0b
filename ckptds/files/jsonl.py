"""read_jsonl."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from ckptds.errors import DataError
from ckptds.files.parsing import BadRecord, Misfit
from ckptds.files.text import BARE_RETURNS, TextParser, TextReader
from ckptds.storage.paths import base_name
from ckptds.storage.stored import Stored

_standard_parse = json.JSONDecoder().decode
_LOOK_AHEAD = 4096
_IS_ARRAY = "the file is one JSON array, and not one value on each line. Read its items with read_json."


@cache
def _quick_parse() -> Callable[[bytes], Any] | None:
    """msgspec gives the standard parser's values, and refuses the rest: NaN, infinities and lone surrogates.

    orjson would turn a large integer into a float.
    """
    try:
        import msgspec
    except ImportError:  # It comes with the files extra, which JSONL does not require.
        return None
    return msgspec.json.Decoder().decode


def line_parser() -> Callable[[bytes], Any]:
    """For UTF-8. If it raises a `ValueError` or a `RecursionError`, only a `JsonlParser` can say what the line is."""
    return _quick_parse() or (lambda line: _standard_parse(line.decode()))


class ReadJsonl(TextReader):
    op = "read_jsonl"

    def parser(self, stored: Stored) -> "JsonlParser":
        return JsonlParser(self, stored)


class JsonlParser(TextParser[ReadJsonl]):
    def __init__(self, reader: ReadJsonl, stored: Stored) -> None:
        super().__init__(reader, stored)
        self._parse = (_quick_parse() if self.encoding == "utf-8" else None) or self._parse_slowly
        if self.peek_text(_LOOK_AHEAD).lstrip().startswith("["):
            self._refuse_array(base_name(stored.path).lower())

    def _refuse_array(self, name: str) -> None:
        """For a file that starts with a bracket, as one of JSON Lines may too."""
        start = self.offset
        lines: list[bytes] = []
        with suppress(DataError):
            while len(lines) < 2 and (line := self._next_line()):
                lines.append(line)
        alone = len(lines) == 1 and self.stream.tell() == self.offset and self._is_at_end()
        self.jump(start)
        if not lines:  # Too long, which reading will report.
            return
        first, *second = (line.decode(self.encoding, "replace").strip() for line in lines)
        try:
            items = _standard_parse(first)
        except (ValueError, RecursionError):
            if second and (first == "[" or (first[-1] in ",[{" and not second[0].startswith("["))):
                raise self.error("line 1", _IS_ARRAY, Misfit) from None
            return
        # A shard may hold a single record that is a list, such as one conversation.
        objects = bool(items) and all(type(item) is dict for item in items)
        if re.search(r"\.(jsonl|jsonlines|ndjson)\b", name):
            suspect = objects and not lines[0].endswith(self.newline)
        else:
            suspect = objects or bool(re.search(r"\.json\b", name))
        if alone and suspect:
            problem = f"{_IS_ARRAY} If it is a single record, name the file .jsonl and end the line."
            raise self.error("line 1", problem, Misfit)

    def _is_at_end(self) -> bool:
        try:
            return not self.stream.peek(1)
        except DataError:
            return False

    def _is_blank(self, line: bytes) -> bool:
        return (line if self.newline == b"\n" else line.decode(self.encoding, "replace").encode()).isspace()

    def _next_line(self) -> bytes:
        """The next line that is not blank, or b"" at the end."""
        while line := self.read_line():
            self.offset += (size := len(line))
            self.count += 1
            if size > self.reader.max_record_bytes:
                self.check_size(line)
            if not self._is_blank(line):
                break
        return line

    def too_large(self, what: str) -> str:
        hint = " If the file is one JSON array, use read_json." if self.count == 1 else ""
        return super().too_large(what) + hint

    def records(self) -> Iterator[Any]:
        read_line, parse, limit = self.read_line, self._parse, self.reader.max_record_bytes
        while line := read_line():
            self.offset += (size := len(line))
            self.count += 1
            if size > limit:
                self.check_size(line)
            try:
                value = parse(line)
            except (ValueError, RecursionError):
                if self._is_blank(line):
                    continue
                value = self._parse_or_explain(line)
            yield value

    def _parse_slowly(self, line: bytes) -> Any:
        return _standard_parse(line.decode(self.encoding).removeprefix("\ufeff"))  # Files that were joined keep theirs.

    def _parse_or_explain(self, line: bytes) -> Any:
        try:
            return self._parse_slowly(line)
        except UnicodeError as error:
            raise self.bad_line(line, self.count, self.undecodable(error)) from None
        except json.JSONDecodeError as error:
            if self.count == 1 and error.doc[: error.pos].endswith("\r"):
                raise self.error("line 1", BARE_RETURNS, Misfit) from None
            problem = f"not valid JSON ({error.msg}: column {error.pos + 1}). Each line must hold one whole value."
            raise self.bad_line(line, self.count, problem) from None
        except (ValueError, RecursionError) as error:
            problem = f"the JSON is past a limit of Python's parser ({error})."
            raise self.error(f"line {self.count}", problem, BadRecord) from None

    def pass_records(self, count: int) -> int:
        passed = 0
        while passed < count and self._next_line():
            passed += 1
        return passed
