"""read_json: the items of one large array, parsed one at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from ckptds.errors import DataError
from ckptds.files.parsing import BadRecord, Misfit
from ckptds.files.sequential import file_layout
from ckptds.files.text import TextParser, TextReader
from ckptds.storage.stored import Stored

_parse_at = json.JSONDecoder().raw_decode
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_PIECE = 2**16
_LONGEST_TOKEN = 16
"""A word, an escape or the start of an exponent that is cut off fails no further than this from the cut."""
_END: Any = object()


class ReadJson(TextReader):
    op = "read_json"
    layout = file_layout("offset", "item")

    def parser(self, stored: Stored) -> "JsonParser":
        return JsonParser(self, stored)


class JsonParser(TextParser[ReadJson]):
    """`offset` is the end of an item, or the start of the text. In `_text`, which is decoded ahead, that is `_at`."""

    def __init__(self, reader: ReadJson, stored: Stored) -> None:
        super().__init__(reader, stored)
        self._start = self.offset
        # Either way, text that is not valid turns into lone surrogates, and back into as many bytes.
        self._errors = "surrogateescape" if self.newline == b"\n" else "surrogatepass"
        self.jump(self.offset)

    def jump(self, offset: int, count: int = 0) -> None:
        super().jump(offset, count)
        self._decode = codecs.getincrementaldecoder(self.encoding)(self._errors).decode
        self._text, self._at = "", 0

    def seek_boundary(self, offset: int) -> bool:
        self.jump(offset, self.count)
        return self.stream.tell() == offset

    @property
    def _place(self) -> str:
        return f"item {self.count} at offset {self.offset}"

    def _read_more(self) -> bool:
        """Double the text that lies ahead, so that a long item is parsed only a few times. False at the end."""
        if len(self._text) - self._at > self.reader.max_record_bytes + _PIECE:
            raise self.error(self._place, self.too_large("the item"))
        pieces: list[bytes] = []
        wanted = max(len(self._text) - self._at, 1)
        try:
            while wanted > 0 and (piece := self.stream.read1(_PIECE)):
                pieces.append(piece)
                wanted -= len(piece)
        except DataError:
            if not pieces:  # Otherwise it comes again once they are used up.
                raise
        try:
            self._text += self._decode(b"".join(pieces), not pieces)
        except UnicodeError as error:
            raise self.error(self._place, self.undecodable(error)) from None
        return bool(pieces)

    def _skip_space(self, at: int) -> int:
        """Where the next character is, from `at` on. At the end of the file that is the length of the text."""
        while not (found := _NOT_SPACE.search(self._text, at)):
            at = len(self._text)
            if not self._read_more():
                return at
        return found.start()

    def _item_start(self) -> int | None:
        at = self._skip_space(self._at)
        mark = self._text[at : at + 1]
        if self.offset == self._start:
            if mark == "{":
                problem = "the file holds an object, and not an array. For one object on each line, use read_jsonl."
                raise self.error(self._place, problem, Misfit)
            if mark != "[":
                raise self._unexpected(mark, "'['")
            at = self._skip_space(at + 1)
            if not self._text.startswith("]", at):
                return at
        elif mark == ",":
            return self._skip_space(at + 1)
        elif mark != "]":
            raise self._unexpected(mark, "',' or ']'")
        if (after := self._skip_space(at + 1)) < len(self._text):
            problem = "more follows the array. For one array on each line, use read_jsonl."
            raise self.error(self._place, problem, Misfit if self._text[after] == "[" else DataError)
        return None

    def _unexpected(self, mark: str, expected: str) -> DataError:
        if not mark:
            return self.truncated(self._place)
        return self.error(self._place, f"not valid JSON (expected {expected}, but found {mark!r}).")

    def _item_at(self, start: int) -> tuple[Any, int]:
        while True:
            try:
                item, end = _parse_at(self._text, start)
            except json.JSONDecodeError as error:
                open_string = error.msg.startswith("Unterminated")
                if (open_string or len(self._text) - error.pos < _LONGEST_TOKEN) and self._read_more():
                    continue
                if open_string or error.pos == len(self._text):
                    raise self.truncated(self._place) from None
                raise self.error(self._place, f"not valid JSON ({error.msg}).") from None
            except (ValueError, RecursionError) as error:
                raise self.error(self._place, f"the JSON is past a limit of Python's parser ({error}).") from None
            if type(item) not in (int, float) or len(self._text) - end > 2 or self._text[end:].strip(".eE+-"):
                return item, end
            if not self._read_more():  # A number may go on.
                raise self.truncated(self._place)

    def _next_item(self, *, checked: bool) -> Any:
        if self._at > _PIECE and self._at * 2 > len(self._text):
            self._text, self._at = self._text[self._at :], 0
        if (start := self._item_start()) is None:
            return _END
        item, end = self._item_at(start)
        passed, problem = self._text[self._at : end], None
        try:
            size = len(passed.encode(self.encoding))
        except UnicodeError:
            size = len(passed.encode(self.encoding, self._errors))
            problem = f"the text is not valid {self.encoding}. Pass the file's encoding, such as encoding='cp1252'."
        if size - (start - self._at) * len(self.newline) > self.reader.max_record_bytes:
            raise self.error(self._place, self.too_large("the item"))
        error = self.error(self._place, problem, BadRecord) if problem and checked else None
        self._at, self.offset, self.count = end, self.offset + size, self.count + 1
        if error:
            raise error
        return item

    def records(self) -> Iterator[Any]:
        while (item := self._next_item(checked=True)) is not _END:
            yield item

    def pass_record(self) -> bool:
        return self._next_item(checked=False) is not _END
