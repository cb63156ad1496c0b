"""Two ways to choose among weighted sources. Both use integers alone, and so choose alike on every platform."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from ckptds.kernel.context import Key
from ckptds.kernel.randomness import draws

_BLOCK = 1024
_FEW = 32
_SHARE_BITS = 52


def _whole_numbers(weights: Mapping[Key, float]) -> list[int]:
    """In the same proportions. Every float is a fraction whose denominator is a power of two."""
    ratios = [weight.as_integer_ratio() for weight in weights.values()]
    scale = max(denominator for _, denominator in ratios)
    return [numerator * (scale // denominator) for numerator, denominator in ratios]


class Lottery:
    """Draw number n picks the first source whose running sum of weights passes the key's value number n."""

    def __init__(self, weights: Mapping[Key, float], key: int) -> None:
        self._key = key
        self._sources = list(weights)
        self._places = {source: place for place, source in enumerate(weights)}
        self._weights = _whole_numbers(weights)
        sums = [0, *accumulate(self._weights)]
        self.total = sums[-1]
        self._tree = [sums[node] - sums[node & (node - 1)] for node in range(len(sums))]
        """A Fenwick tree, in which a source is found or removed in logarithmic time."""
        self._first, self._values = 0, np.empty(0, np.uint64)

    def remove(self, source: Key) -> None:
        place = self._places[source]
        weight, self._weights[place] = self._weights[place], 0
        self.total -= weight
        node = place + 1
        while node < len(self._tree):
            self._tree[node] -= weight
            node += node & -node

    def choices(self, first: int) -> Iterator[Key]:
        """Some draws, from number `first` on. They hold until a source is removed."""
        if not self._first <= first < self._first + len(self._values):
            self._first, self._values = first, draws(self._key, first, _BLOCK)
        values = self._values[first - self._first :]
        if len(self._sources) > _FEW:
            return map(self._find, values)
        live = [source for source, weight in zip(self._sources, self._weights, strict=True) if weight]
        sums = list(accumulate(filter(None, self._weights)))[:-1]
        thresholds = np.array([(part << 64) // self.total for part in sums], dtype=np.uint64)
        return map(live.__getitem__, np.searchsorted(thresholds, values, side="right").tolist())

    def _find(self, value: Any) -> Key:
        wanted, place, tree = -(-(int(value) + 1) * self.total >> 64), 0, self._tree
        step = 1 << len(tree).bit_length()
        while step := step >> 1:
            if place + step < len(tree) and tree[place + step] < wanted:
                place += step
                wanted -= tree[place]
        return self._sources[place]


Ledger = tuple[tuple[Key, int, int], ...]
"""For each source that can be chosen: its share, and the measure that it had given when these shares began."""


def ledger_for(weights: Mapping[Key, float], measured: Mapping[Key, int], current: Ledger | None) -> Ledger:
    """The `current` one if it has these weights, and otherwise one that begins now."""
    numbers = _whole_numbers(weights)
    total = sum(numbers)
    shares = {source: max((number << _SHARE_BITS) // total, 1) for source, number in zip(weights, numbers, strict=True)}
    if current is not None and {source: share for source, share, _ in current} == shares:
        return current
    return tuple((source, share, measured.get(source, 0)) for source, share in shares.items())


def furthest_behind(ledger: Ledger, measured: Mapping[Key, int], key: int, number: int) -> Key:
    """The source that is owed the most of its share. Draw `number` of the key settles a tie."""
    given = [measured.get(source, 0) - before for source, _, before in ledger]
    total, whole = sum(given), sum([share for _, share, _ in ledger])
    owed = [share * total - whole * own for (_, share, _), own in zip(ledger, given, strict=True)]
    most = max(owed)
    tied = [source for (source, _, _), own in zip(ledger, owed, strict=True) if own == most]
    return tied[int(draws(key, number, 1)[0]) % len(tied) if len(tied) > 1 else 0]
