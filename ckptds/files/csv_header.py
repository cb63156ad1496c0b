"""Telling whether the first row of a CSV file really is its header, with the delimiter that was given."""

import re
from collections import Counter
from collections.abc import Callable

from ckptds.core.description import show

SAMPLE_LINES = 20

_OTHER_DELIMITERS = ";\t|"
_SKIP = "If it is a title, pass skip_rows= with the number of lines above the header."


def hint_problem(lines: list[str]) -> str | None:
    """Excel lets a first line name the delimiter."""
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?\n', lines[0])):
        return f"this line is not the header. Pass delimiter={hint[1]!r}, and skip_rows=1."
    return None


def is_spaced(rows: list[list[str]]) -> bool:
    """The header has a space after every delimiter, as a file typed by hand does, so such spaces are not data."""
    return bool(rows) and len(rows[0]) > 1 and all(name.startswith(" ") for name in rows[0][1:])


def delimiter_problem(split: Callable[[str], list[list[str]]]) -> str | None:
    """For a file that is read with the default delimiter. `split` gives its first rows under any delimiter."""
    by_comma = _widths(split(","))
    for delimiter in _OTHER_DELIMITERS:
        widths = _widths(split(delimiter))
        header, usual = widths[0], _usual(widths)
        in_header = header > 1 and (by_comma[0] == 1 or header == usual >= by_comma[0])
        under_title = header == 1 and usual > 1 and (by_comma[0] == 1 or usual > _usual(by_comma) != by_comma[0])
        if in_header or under_title:
            title = "" if header == usual else ", and skip_rows= with the number of lines above the header"
            return (
                f"the columns seem to be separated by {delimiter!r}, not by commas. "
                f"Pass delimiter={delimiter!r}{title}. If commas are right, say so with delimiter=','."
            )
    return None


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
        return f"the header names two columns {show(repeated[0])}, so one would be lost. Rename one of them."
    return None


def unnamed(header: list[str]) -> list[int]:
    """The columns to drop, which must be empty. A first column with no name is kept: pandas writes its index so."""
    return [index for index, name in enumerate(header) if index and not name]


def _widths(rows: list[list[str]]) -> list[int]:
    return [len(row) for row in rows] or [1]


def _usual(widths: list[int]) -> int:
    """The width of most rows after the first, where later rows win a tie; or the first's if there are no others."""
    return Counter(reversed(widths[1:] or widths)).most_common(1)[0][0]
