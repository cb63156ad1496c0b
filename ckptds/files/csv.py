"""read_csv."""

import importlib.util
import reprlib
import sys
from functools import cache, partial
from typing import Any

from ckptds.core import checks
from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run
from ckptds.core.description import show
from ckptds.core.layout import Snapshot
from ckptds.core.stage import arg
from ckptds.files.csv_header import SAMPLE_LINES, delimiter_problem, header_problem, hint_problem, is_spaced, unnamed
from ckptds.files.csv_types import PARSERS, column_types
from ckptds.files.storage import Stored
from ckptds.files.text import BARE_RETURNS, TextCursor, TextReader

_SAMPLE_BYTES = 2**16


@cache
def _csv() -> Any:
    """A private instance of the standard parser, whose limit on a field's size is otherwise shared by the process."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


def _delimiter(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, but got {reprlib.repr(value)}")
    if len(value) != 1 or value in '"\r\n\0':
        raise ValueError(f"{name} must be one character, and no quote or line end, but got {reprlib.repr(value)}")
    return str(value)


class ReadCsv(TextReader):
    delimiter: str | None = arg(checks.optional(_delimiter))
    """None is a comma that the user did not ask for, which the file must bear out."""
    skip_rows: int = arg(checks.natural)
    types: dict[str, str] | None = arg(column_types)

    op = "read_csv"

    def fields(self, *roles: Any) -> dict[str, Any]:
        found = super().fields(*roles)
        if "delimiter" in found:  # Spelling out the default does not change the stream.
            found["delimiter"] = self.delimiter or ","
        return found

    def portable(self) -> dict[str, Any]:
        return super().portable() | {"delimiter": self.delimiter}

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _CsvCursor(self, ctx, state)


def _split(lines: list[str], delimiter: str, *, spaced: bool = False) -> list[list[str]]:
    rows = _csv().reader(lines, delimiter=delimiter, skipinitialspace=spaced)
    return [row for row in rows if not _is_blank(row)]


def _is_blank(row: list[str]) -> bool:
    return len(row) < 2 and not "".join(row).strip()


class _CsvCursor(TextCursor[ReadCsv]):
    """The parser asks for a line only when it needs one, so after each row `offset` is where that row ends."""

    _header: list[str]
    _first_line = 0
    _first_offset = 0
    _last_line = b""
    _problem: str | None = None
    """What is wrong with the row being read."""

    def enter(self, stored: Stored) -> None:
        super().enter(stored)
        while self.count < self.stage.skip_rows:
            self._first_line, self._first_offset = self.count + 1, self.offset
            if not self._read_text():
                raise self.error(f"line {self.count}", f"the file ends within skip_rows={self.stage.skip_rows}.")
        delimiter = self.stage.delimiter or ","
        sample = self._sample()
        problem = hint_problem(sample) or (None if self.stage.delimiter else delimiter_problem(partial(_split, sample)))
        if problem:
            raise self.error(f"line {self.count + 1}", problem)
        spaced = is_spaced(_split(sample, delimiter))
        lines = iter(self._read_text, "")
        self._parser = _csv().reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        self._header = []
        header = self._next_row()
        self._header = header or []
        if header is not None:
            # The sample's last row may be cut off inside quotes.
            cut = sum(line.count('"') for line in sample) % 2
            rows = _split(sample, delimiter, spaced=spaced)[1 : -1 if cut else None]
            if problem := self._problem or header_problem(header, rows) or self._missing_column():
                raise self.error(f"line {self._first_line}", problem)
        self._unnamed = unnamed(self._header)
        self._kept = [(index, name) for index, name in enumerate(self._header) if name or not index]
        self._parsers = [(name, kind, PARSERS[kind]) for name, kind in (self.stage.types or {}).items()]

    def leave(self) -> None:
        super().leave()
        self._parser = None

    def _missing_column(self) -> str | None:
        for name in self.stage.types or ():
            if name not in self._header:
                return f"types names a column {name!r}, but the header has {show(self._header)}."
        return None

    def _sample(self) -> list[str]:
        """The next few lines, without moving."""
        lines: list[str] = []
        size = 0
        while len(lines) < SAMPLE_LINES and (size < _SAMPLE_BYTES or len(lines) < 3) and (line := self.read_line()):
            size += len(line)
            lines.append(line.decode(self.encoding, "replace").replace("\r", ""))
            if len(line) > self.stage.max_record_bytes:
                break
        self.stream.seek(self.offset)
        return lines

    def _read_text(self) -> str:
        line = self.read_line()
        if not line:
            self._last_line = b""
            return ""
        self.offset += len(line)
        self.count += 1
        self._last_line = line
        if self.offset - self._first_offset > self.stage.max_record_bytes + 2 * len(self.newline):
            raise self.too_large(f"line {self._first_line}", "the row, in which a quote may have been left open,")
        try:
            return line.decode(self.encoding)
        except UnicodeError as error:
            self._problem = self.undecodable(error)
            return line.decode(self.encoding, "replace")

    def _next_row(self) -> list[str] | None:
        """The fields of the next row that is not blank. If `_problem` is set afterwards, they mean nothing."""
        while True:
            self._first_line, self._first_offset, self._problem = self.count + 1, self.offset, None
            try:
                row: list[str] | None = next(self._parser, None)
            except _csv().Error as error:
                self._problem = self._malformed(str(error))
                return []
            # In a table of one column, spaces alone are a value.
            if row is None or len(row) > 1 or (row and len(self._header) == 1) or not _is_blank(row):
                return row

    def _malformed(self, reason: str) -> str:
        """The problem with a row that the parser gave up on. Raises if there is no telling where the next starts."""
        place = f"line {self._first_line}"
        if not self._last_line:
            raise self.error(place, "a quote is never closed, so the file may be truncated.") from None
        if "new-line" in reason:
            return BARE_RETURNS if self.count == 1 else "a carriage return stands outside quotes, in mid-line."
        problem = 'text follows a closing quote. Inside quotes, a quote is written twice: "".'
        if self.count > self._first_line or self._last_line.count(b'"') % 2:
            raise self.error(place, problem) from None
        return problem

    def records(self) -> Run:
        header = self._header
        while (row := self._next_row()) is not None:
            if self._problem:
                element = None
            elif len(row) == len(header) and not self._unnamed:
                element = dict(zip(header, row, strict=False))
            else:
                element = self._fit(row)
            if element is not None and self._parsers:
                self._convert(element)
            yield self.bad_line(self._last_line, self._first_line, self._problem) if self._problem else element

    def _fit(self, row: list[str]) -> dict[str, Any] | None:
        if len(row) != len(self._header):
            self._problem = f"the row has {len(row)} fields, but the header has {len(self._header)}."
        elif stray := [index for index in self._unnamed if row[index]]:
            self._problem = f"column {stray[0] + 1} holds {show(row[stray[0]])}, but has no name in the header."
        else:
            return {name: row[index] for index, name in self._kept}
        return None

    def _convert(self, element: dict[str, Any]) -> None:
        for name, kind, parse in self._parsers:
            try:
                element[name] = parse(element[name])
            except ValueError:
                self._problem = (
                    f"column {name!r} holds {show(element[name])}, which is not a valid {kind}. "
                    "Correct it, or leave the column out of types and convert it in a map."
                )
                return

    def pass_records(self, count: int) -> int:
        passed = 0
        while passed < count and self._next_row() is not None:
            passed += 1
        return passed
