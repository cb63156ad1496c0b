"""Numeric ranges in a path, as in `shard-{000..127}.tar`."""

import math
import re
from itertools import product

MOST_NAMES = 1_000_000
_RANGE = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}")


def has_ranges(pattern: str) -> bool:
    return _RANGE.search(pattern) is not None


def expand_ranges(pattern: str) -> list[str]:
    """The names that a shell would make, in its order: both ends count, and the last range runs fastest."""
    pieces = _RANGE.split(pattern)
    texts, ends = pieces[::3], list(zip(pieces[1::3], pieces[2::3], strict=True))
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ends) > MOST_NAMES:
        raise ValueError(f"the brace ranges in a path give more than {MOST_NAMES:,} names. Use a glob or a list.")
    choices = [[number + text for number in _numbers(*pair)] for pair, text in zip(ends, texts[1:], strict=True)]
    return ["".join(parts) for parts in product(texts[:1], *choices)]


def _numbers(first: str, last: str) -> list[str]:
    padded = any(end.startswith("0") and end != "0" for end in (first, last))
    width = max(len(first), len(last)) if padded else 0
    step = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]
