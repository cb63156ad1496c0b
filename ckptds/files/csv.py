"""read_csv."""

import importlib.util
import reprlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from ckptds.common import checks
from ckptds.common.messages import show
from ckptds.errors import DataError
from ckptds.files import csv_header
from ckptds.files.csv_types import PARSERS, column_names, column_types
from ckptds.files.parsing import BadRecord, Misfit
from ckptds.files.text import BARE_RETURNS, TextParser, TextReader
from ckptds.kernel.changes import Accepted, Change, Effect, Refusal
from ckptds.kernel.stage import arg
from ckptds.storage.paths import base_name
from ckptds.storage.stored import Stored

_FIRST_BYTES, _SAMPLE_BYTES = 2**12, 2**16
_AS_TEXT = "If quotes are plain text in this file, pass quoting=False."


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


def _quoting(name: str, value: Any) -> bool | str:
    """Numbers are refused: among the constants of the `csv` module, 0 turns quoting on."""
    if type(value) is not bool and not (type(value) is str and value == "strict"):
        raise TypeError(f"{name} must be True, False or 'strict', but got {reprlib.repr(value)}")
    return value


class ReadCsv(TextReader):
    delimiter: str | None = arg(checks.optional(_delimiter))
    """None leaves it to each file. A state records that as a comma, as those of 0.1.0 do."""
    skip_rows: int = arg(checks.natural)
    types: dict[str, str] | None = arg(column_types)
    column_names: tuple[str, ...] | None = arg(checks.optional(column_names), default=None)
    quoting: bool | str = arg(_quoting, default=True)

    op = "read_csv"

    def fields(self, *roles: Any) -> dict[str, Any]:
        found = super().fields(*roles)
        if "delimiter" in found:  # Spelling out the default does not change the stream.
            found["delimiter"] = self.delimiter or ","
        if found.get("quoting") == "strict":  # Nor does waiving a refusal.
            del found["quoting"]
        return found

    def portable(self) -> dict[str, Any]:
        quoting = {} if self.quoting is True else {"quoting": self.quoting}
        return super().portable() | {"delimiter": self.delimiter} | quoting

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        """Names that take the place of the header leave every row where it was."""
        old, new = change.saved.node.argument, change.new.argument
        replace_header = not old("column_names") and new("column_names") and new("skip_rows") == old("skip_rows") + 1
        if replace_header and change.name in ("column_names", "skip_rows"):
            return Accepted(Effect.VALUES)
        return super().accept(change)

    def parser(self, stored: Stored) -> "CsvParser":
        return CsvParser(self, stored)


def _is_blank(row: list[str]) -> bool:
    return len(row) < 2 and not "".join(row).strip()


class CsvParser(TextParser[ReadCsv]):
    """The `csv` module asks for a line only when it needs one, so after each row `offset` is where that row ends."""

    _first_line = 0
    _first_offset = 0
    _last_line = b""
    _problem: str | None = None
    """What is wrong with the row being read."""

    def __init__(self, reader: ReadCsv, stored: Stored) -> None:
        super().__init__(reader, stored)
        self._longest_row = reader.max_record_bytes + 2 * len(self.newline)
        self._header: list[str] = []
        self._lines: list[str] = []
        """Those of the row being read."""
        start = self.peek_text(_FIRST_BYTES)
        if csv_header.has_bare_returns(start if "\n" in start else self.peek_text(_SAMPLE_BYTES)):
            self.end_lines_at_returns()
        try:
            while self.count < reader.skip_rows:
                if not self._pass_line():
                    raise self.error(f"line {self.count}", f"the file ends within skip_rows={reader.skip_rows}.")
            self._read_header(self._settle_delimiter(base_name(stored.path)))
        except BadRecord as error:  # No row can be read without the header.
            raise DataError(*error.args) from None
        self._unnamed = csv_header.unnamed(self._header)
        self._kept = [(index, name) for index, name in enumerate(self._header) if name or not index]
        self._parsers = [(name, kind, PARSERS[kind]) for name, kind in (reader.types or {}).items()]

    def _settle_delimiter(self, file_name: str) -> list[str]:
        """Returns the first lines of the table."""
        sample, given = self._sample(), self.reader.delimiter
        problem = None
        if sample and (hinted := csv_header.hinted_delimiter(sample[0])):
            self._delimiter = hinted
            if given not in (None, hinted):
                problem = f"this line says that the delimiter is {hinted!r}. Leave delimiter out."
            else:
                self._pass_line()
                del sample[0]
        elif given:
            self._delimiter = given
        else:
            self._delimiter, problem = csv_header.find_delimiter(partial(self._split, sample), file_name)
        if problem:
            raise self.error(f"line {self.count + 1}", problem, self._misfit_unless_binary(sample))
        return sample

    @staticmethod
    def _misfit_unless_binary(sample: list[str]) -> type[DataError]:
        return DataError if any("\0" in line or "\ufffd" in line for line in sample) else Misfit

    def _read_header(self, sample: list[str]) -> None:
        names = self.reader.column_names
        self._spaced = csv_header.is_spaced(self._split(sample, self._delimiter))
        self.jump(self.offset, self.count)
        # The sample's last row may be cut off inside quotes.
        cut = self.reader.quoting and sum(line.count('"') for line in sample) % 2
        rows = self._split(sample, self._delimiter, self._spaced)[: -1 if cut else None]
        if names:
            self._header, self._first_line = list(names), self.count + 1
            problem = csv_header.names_problem(self._header, rows)
        elif (header := self._next_row()) is None:
            return
        elif self._problem:
            raise self.error(f"line {self._first_line}", self._problem)
        else:
            self._header = header
            problem = self._headerless(rows[1:]) or csv_header.header_problem(header, rows[1:])
        if problem := problem or self._missing_column():
            raise self.error(f"line {self._first_line}", problem, self._misfit_unless_binary(sample))

    def jump(self, offset: int, count: int = 0) -> None:
        super().jump(offset, count)
        self._rows = self._csv_reader(iter(self._read_text, ""), self._delimiter, self._spaced, strict=True)

    def _headerless(self, rows: list[list[str]]) -> str | None:
        if set(self.reader.types or ()) & set(self._header) or not csv_header.is_data(self._header, rows):
            return None
        return (
            f"the first row, {show(self._header)}, looks like data and not like a header. "
            "Name the columns with column_names=. If it is the header, pass skip_rows=1 too."
        )

    def _missing_column(self) -> str | None:
        for name in self.reader.types or ():
            if name not in self._header:
                return f"types names a column {name!r}, but the header has {show(self._header)}."
        return None

    def _csv_reader(self, lines: Any, delimiter: str, spaced: bool, strict: bool = False) -> Iterator[list[str]]:
        quoting = _csv().QUOTE_MINIMAL if self.reader.quoting else _csv().QUOTE_NONE
        rows: Iterator[list[str]] = _csv().reader(
            lines, delimiter=delimiter, skipinitialspace=spaced, quoting=quoting, strict=strict
        )
        return rows

    def _split(self, lines: list[str], delimiter: str, spaced: bool = False) -> list[list[str]]:
        return [row for row in self._csv_reader(lines, delimiter, spaced) if not _is_blank(row)]

    def _sample(self) -> list[str]:
        """The next few lines, without moving. Damage is left for reading to find."""
        lines: list[str] = []
        size = 0
        with suppress(DataError):
            while len(lines) < csv_header.SAMPLE_LINES and (size < _SAMPLE_BYTES or len(lines) < 3):
                if not (line := self.read_line()):
                    break
                size += len(line)
                lines.append(line.decode(self.encoding, "replace").replace("\r", "").replace("\n", "") + "\n")
                if len(line) > self.reader.max_record_bytes:
                    break
        self.stream.seek(self.offset)
        return lines

    def _pass_line(self) -> bool:
        self._first_line, self._first_offset = self.count + 1, self.offset
        return bool(self._read_text())

    def _read_text(self) -> str:
        self._last_line = line = self.read_line()
        if not line:
            return ""
        self.offset += len(line)
        self.count += 1
        if self.offset - self._first_offset > self._longest_row:
            problem = self.too_large("the row, in which a quote may have been left open,")
            raise self.refused_record(f"line {self._first_line}", problem, self._pass_rest_of_row)
        try:
            text = line.decode(self.encoding)
        except UnicodeError as error:
            self._problem = self.undecodable(error)
            text = line.decode(self.encoding, "replace")
        self._lines.append(text)
        return text

    def _pass_rest_of_row(self) -> None:
        """Go on to the first line end that an even number of quotes precedes."""
        piece, quotes = self._last_line, sum(text.count('"') for text in self._lines)
        while piece:
            quotes += piece.decode(self.encoding, "replace").count('"')
            if piece.endswith(self.newline):
                if not (self.reader.quoting and quotes % 2):
                    return
                self.count += 1
            piece = self.read_line()
            self.offset += len(piece)
        if self.reader.quoting and quotes % 2:
            raise self._never_closed()

    def _next_row(self) -> list[str] | None:
        """The fields of the next row that is not blank. If `_problem` is set afterwards, they mean nothing."""
        while True:
            self._first_line, self._first_offset, self._problem = self.count + 1, self.offset, None
            self._lines.clear()
            try:
                row = next(self._rows, None)
            except _csv().Error as error:
                self._problem = self._malformed(str(error))
                return []
            if len(self._lines) > 1:
                self._check_quotes_are_no_text()
            # In a table of one column, spaces alone are a value.
            if row is None or len(row) > 1 or (row and len(self._header) == 1) or not _is_blank(row):
                return row

    def _check_quotes_are_no_text(self) -> None:
        """Many programs write tab-separated text without quoting. Then two quotes can seem to join several rows."""
        if self._delimiter != "\t" or self.reader.quoting == "strict" or len(self._header) < 2:
            return
        lines = [line for line in self._lines if line.strip("\r\n")]
        ends_differ = lines[-1].endswith("\r\n") and not lines[0].endswith("\r\n")
        if not ends_differ and all(line.count("\t") == len(self._header) - 1 and '""' not in line for line in lines):
            raise self.error(
                f"line {self._first_line}",
                f"quotes join this line and the next {len(self._lines) - 1} into one row, but each looks like a whole "
                f"row. {_AS_TEXT} If they are one row, pass quoting='strict'.",
                Misfit,
            )

    def _never_closed(self) -> DataError:
        problem = f"a quote is never closed, so the file may be truncated. {_AS_TEXT}"
        return self.error(f"line {self._first_line}", problem)

    def _malformed(self, reason: str) -> str:
        """The problem with a row that `csv` gave up on. Raises if there is no telling where the next starts."""
        if not self._last_line:
            raise self._never_closed() from None
        if "new-line" in reason:
            return BARE_RETURNS if self.count == 1 else "a carriage return stands outside quotes, in mid-line."
        problem = f'text follows a closing quote. Inside quotes, a quote is written twice: "". {_AS_TEXT}'
        if self.count > self._first_line or self._last_line.count(b'"') % 2:
            raise self.error(f"line {self._first_line}", problem) from None
        return problem

    def records(self) -> Iterator[Any]:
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
            if self._problem:
                raise self.bad_line(self._last_line, self._first_line, self._problem)
            yield element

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

    def pass_record(self) -> bool:
        return self._next_row() is not None
