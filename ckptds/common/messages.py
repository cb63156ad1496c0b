"""The logger, and values made short enough for a message."""

import logging
import re
import reprlib
from typing import Any

import numpy as np

log = logging.getLogger("ckptds")

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""C0, DEL and C1; Unicode's Bidi_Control characters; the line and paragraph separators; and lone surrogates."""
_WIDEST_CELL = 100


def escaped(text: str) -> str:
    """Text that cannot move a terminal's cursor or reorder a line."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class Shortener(reprlib.Repr):
    """Never asks numpy to print records, objects or items of no width, of which a few bytes can describe billions."""

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, tuple) and hasattr(x, "_fields"):  # reprlib would go by its name, which may be "array".
            return type(x).__name__ + self.repr_dict(dict(zip(x._fields, x, strict=True)), level)
        return super().repr1(x, level)

    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, np.ndarray | np.void) and (x.dtype.kind in "VO" or not x.itemsize):
            return f"{x.dtype}{list(x.shape)}"
        return self.repr_dict(x, level) if isinstance(x, dict) else super().repr_instance(x, level)


_shortener = Shortener()
_shortener.maxstring = _shortener.maxother = 200
_shortener.maxdict = _shortener.maxlist = _shortener.maxtuple = 16


def show(value: Any) -> str:
    """A value of any size, short enough for a message."""
    try:
        return _shortener.repr(value)
    except ValueError:  # An int with more digits than Python prints.
        return f"<a large {type(value).__name__}>"


def table(rows: list[list[str]], most: int) -> list[str]:
    """A heading and up to `most` rows as lines, with names on the left and figures on the right."""
    shown = [[escaped(cell[:_WIDEST_CELL]) for cell in row] for row in rows[: most + 1]]
    first, *widths = (max(map(len, column)) for column in zip(*shown, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in shown]
    return lines + [f"... and {len(rows) - len(shown):,} more"] * (len(rows) > len(shown))
