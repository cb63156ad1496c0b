"""How many elements each file of a source with random access had, when a few have been deleted or repaired since.

A state has sums of the lengths, weighted by powers of the files' numbers. Each sum makes up for one unknown length.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from math import prod
from typing import Any

_POWERS = 6
_PRIME = 2**61 - 1
"""The sums are taken modulo this, so that a state does not grow with the list."""
_LONGEST = 2**44
"""A solution with a longer file is none."""


def length_sums(lengths: Sequence[int]) -> str:
    return " ".join(f"{each:016x}" for each in _sums(dict(enumerate(lengths)), min(_POWERS, 2 * len(lengths) - 1)))


def read_sums(text: Any) -> list[int]:
    with suppress(ValueError):
        if type(text) is str and len(text) < 1000:
            return [int(each, 16) for each in text.split()][:_POWERS]
    return []


def _sums(lengths: Mapping[int, int], count: int) -> list[int]:
    return [sum(length * n**power for n, length in lengths.items()) % _PRIME for power in range(count)]


def _without(sums: list[int], numbers: Iterable[int]) -> list[int]:
    """One sum fewer for each file, in which that file has no part."""
    for number in numbers:
        sums = [(higher - number * lower) % _PRIME for lower, higher in pairwise(sums)]
    return sums


def old_lengths(sums: list[int], now: Sequence[int | None], likely: Sequence[int]) -> tuple[list[int], bool]:
    """The lengths that fit `sums`, and whether they are certain.

    `now` has None for a file that cannot be measured. `likely` has all numbers, first those of files that changed last.
    """
    lengths = [each or 0 for each in now]
    unknown = [number for number, each in enumerate(now) if each is None]
    rest = [(old - new) % _PRIME for old, new in zip(sums, _sums(dict(enumerate(lengths)), len(sums)), strict=True)]
    others = [number for number in likely if now[number] is not None]
    for extra in chain((others[:count] for count in range(_POWERS)), ([number] for number in others)):
        changed = unknown + extra
        is_forced = len(changed) == len(sums) and (not extra or len(changed) == len(now))
        if (len(changed) < len(sums) or is_forced) and not any(_without(rest, changed)):
            found = list(lengths)
            for number in changed:
                fellows = [each for each in changed if each != number]
                weight = pow(prod(number - each for each in fellows), -1, _PRIME)
                found[number] = (found[number] + _without(rest, fellows)[0] * weight) % _PRIME
            if max(found) < _LONGEST:
                return found, True
    total = sums[0] if sums else sum(lengths) + len(unknown) * max(lengths)
    missing = total - sum(lengths)
    if missing > 0:
        takers = unknown or others[:1]
        for place, number in enumerate(takers):
            lengths[number] += (missing + place) // len(takers)
    for number in others if missing < 0 else ():
        taken = min(lengths[number], -missing)
        lengths[number], missing = lengths[number] - taken, missing + taken
    return lengths, False
