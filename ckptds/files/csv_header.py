"""What the first rows of a CSV file say about its delimiter, and about whether the first really is its header."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import pairwise

from ckptds.common.messages import show

SAMPLE_LINES = 20

Split = Callable[[str], list[list[str]]]
"""Gives a file's first rows under any delimiter."""

_OTHER_DELIMITERS = ";\t|"
_SKIP = "If it is a title, pass skip_rows= with the number of lines above the header."
_NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?\s*")
_YEARS = range(1800, 2201)


def hinted_delimiter(line: str) -> str | None:
    """Excel lets a first line name the delimiter."""
    hint = re.fullmatch(r'"?sep=([^"\0])"?\n', line)
    return hint[1] if hint else None


def has_bare_returns(start: str) -> bool:
    """Whether the lines of a file that starts so end in a carriage return alone, as Excel for Mac writes them."""
    outside_quotes = re.sub(r'"[^"]*"?', "_", start)
    return "\n" not in outside_quotes and "\r" in outside_quotes.rstrip("\r")


def is_spaced(rows: list[list[str]]) -> bool:
    """The header has a space after every delimiter, as a file typed by hand does, so such spaces are not data."""
    return bool(rows) and len(rows[0]) > 1 and all(name.startswith(" ") for name in rows[0][1:])


def find_delimiter(split: Split, file_name: str) -> tuple[str, str | None]:
    """The delimiter of a file for which none was given, and the problem with it if there is no one sound reading."""
    widths = {delimiter: _widths(split(delimiter)) for delimiter in "," + _OTHER_DELIMITERS}
    by_comma = widths[","]
    tables = [delimiter for delimiter, found in widths.items() if found[0] == _usual(found) > 1]
    if re.search(r"\.(tsv|tab)\b", file_name.lower()) and ("\t" in tables or max(w[0] for w in widths.values()) == 1):
        return "\t", None
    for delimiter in _OTHER_DELIMITERS:
        header, usual = widths[delimiter][0], _usual(widths[delimiter])
        in_header = header > 1 and (by_comma[0] == 1 or header == usual >= by_comma[0])
        under_title = header == 1 and usual > 1 and (by_comma[0] == 1 or usual > _usual(by_comma) != by_comma[0])
        if in_header or under_title:
            if len(tables) == 1 and tables != [","]:
                return tables[0], None
            title = "" if header == usual else ", and skip_rows= with the number of lines above the header"
            return ",", (
                f"the columns seem to be separated by {delimiter!r}, not by commas. "
                f"Pass delimiter={delimiter!r}{title}. If commas are right, say so with delimiter=','."
            )
    return ",", None


def header_problem(header: list[str], rows: list[list[str]]) -> str | None:
    """`rows` are the first few after the header."""
    named = sum(1 for name in header if name.strip())
    widths = {len(row) for row in rows}
    # A spreadsheet pads a title with empty cells, up to the width of the table.
    overfull = [any(row[len(header) :]) or any(row[i] for i in unnamed(header) if i < len(row)) for row in rows]
    wider_table = sum(overfull) * 2 > len(rows) or overfull[-2:] == [True, True]
    if not named or (named == 1 and wider_table) or (len(rows) > 1 and all(overfull)):
        return f"the first row, {show(header)}, has no name for some columns of the rows below. {_SKIP}"
    if len(rows) > 1 and len(widths) == 1 and max(widths) < named:
        return f"the first row, {show(header)}, has more fields than the rows below. {_SKIP}"
    if repeated := [name for name, times in Counter(header).items() if name and times > 1]:
        return (
            f"the header names two columns {show(repeated[0])}, so one would be lost. "
            "Name the columns with column_names=, and pass over the header with skip_rows=1."
        )
    return None


def names_problem(names: list[str], rows: list[list[str]]) -> str | None:
    """For the first rows of a file whose columns the user has named."""
    if rows[:1] == [names]:
        return "the first row repeats column_names, so the file has a header. Leave column_names out."
    if len(rows) > 1 and all(len(row) != len(names) for row in rows):
        return f"column_names has {len(names)} names, but the rows have {_usual(_widths(rows))} fields."
    return None


def is_data(first: list[str], rows: list[list[str]]) -> bool:
    """Whether a first row is mostly numbers, like the rows below it, and they are not such as columns are named by."""
    columns = [index for index, field in enumerate(first) if _NUMBER.fullmatch(field)]
    if columns[:1] != [0] or len(columns) * 2 <= len(first):
        return False
    below = [row[index] for row in rows for index in columns if index < len(row) and row[index]]
    if sum(1 for field in below if _NUMBER.fullmatch(field)) * 2 < len(below):
        return False
    names = [first[index].strip() for index in columns]
    if not all(name.isdecimal() and len(name) < 8 for name in names):
        return True
    numbers = list(map(int, names))
    if numbers == list(range(len(numbers))):  # As pandas numbers its columns, unless the next row counts on.
        return below[: len(numbers)] == [str(len(numbers) + number) for number in numbers]
    # Years, or such as wavelengths in even steps above a table of fractions.
    is_scale = len(numbers) > 2 and numbers[0] >= 10 and len({b - a for a, b in pairwise(numbers)}) == 1
    has_fractions = bool(below) and not any(field.strip().lstrip("-").isdecimal() for field in below)
    are_labels = all(number in _YEARS for number in numbers) or (is_scale and has_fractions)
    return not (are_labels and all(a < b for a, b in pairwise(numbers)))


def unnamed(header: list[str]) -> list[int]:
    """The columns to drop, which must be empty. A first column with no name is kept: pandas writes its index so."""
    return [index for index, name in enumerate(header) if index and not name]


def _widths(rows: list[list[str]]) -> list[int]:
    return [len(row) for row in rows] or [1]


def _usual(widths: list[int]) -> int:
    """The width of most rows after the first, where later rows win a tie; or the first's if there are no others."""
    return Counter(reversed(widths[1:] or widths)).most_common(1)[0][0]
