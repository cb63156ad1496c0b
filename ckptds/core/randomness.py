"""Keyed, counter-based randomness. Orders come from here and not from numpy, whose streams may change between releases.

Every constant in this file is part of the blob format.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

_U = np.uint64
_GAMMA, _MUL1, _MUL2 = _U(0x9E3779B97F4A7C15), _U(0xBF58476D1CE4E5B9), _U(0x94D049BB133111EB)  # SplitMix64's.
_SORTED_BITS = 18
_FEISTEL_ROUNDS = 8


def derive(*parts: Any) -> int:
    """A 64-bit key from ints, ASCII strings and tuples of them."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def generator_for(key: int, index: int) -> "np.random.Generator":
    return np.random.Generator(np.random.PCG64(xxhash.xxh3_128_intdigest(b"%d" % index, seed=key)))


def draws(key: int, start: int, count: int) -> NDArray[np.uint64]:
    """Numbers `start` to `start + count` of the key's sequence of uniform 64-bit values."""
    values = np.arange(count, dtype=_U)
    values *= _GAMMA
    values += _U((key + (start + 1) * int(_GAMMA)) % 2**64)
    values ^= values >> _U(30)
    values *= _MUL1
    values ^= values >> _U(27)
    values *= _MUL2
    values ^= values >> _U(31)
    return values


def permutation(key: int, length: int) -> NDArray[np.int64]:
    """The key's permutation of `range(length)`, whole."""
    if length > 1 << _SORTED_BITS:
        return permute(key, length, np.arange(length, dtype=np.int64))
    # The low bits hold the index, so no two values tie and every sorting algorithm gives the same order.
    low = _U((1 << _SORTED_BITS) - 1)
    values = draws(key, 0, length)
    values &= ~low
    values |= np.arange(length, dtype=_U)
    values.sort()
    values &= low
    return values.view(np.int64)


_recent_permutation = lru_cache(maxsize=8)(permutation)


def permute(key: int, length: int, indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """`permutation(key, length)[indices]`, in memory that has a bound whatever the length."""
    if length <= 1 << _SORTED_BITS:
        return _recent_permutation(key, length)[indices]
    keys, bits = draws(key, 0, _FEISTEL_ROUNDS), (length - 1).bit_length()
    values = _feistel(keys, bits, indices.astype(_U))
    outside = np.flatnonzero(values >= _U(length))
    while len(outside):  # Cycle walking: a bijection of a power of two, applied until it lands in range.
        values[outside] = walked = _feistel(keys, bits, values[outside])
        outside = outside[walked >= _U(length)]
    return values.view(np.int64)


def _feistel(keys: NDArray[np.uint64], bits: int, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    low_bits, high_bits = bits // 2, bits - bits // 2
    low, high = values & _U((1 << low_bits) - 1), values >> _U(low_bits)
    for key in keys:
        mixed = (low + key) * _MUL1
        mixed ^= mixed >> _U(32)
        mixed *= _MUL2
        mixed >>= _U(64 - high_bits)
        high ^= mixed
        low, high, low_bits, high_bits = high, low, high_bits, low_bits
    high <<= _U(low_bits)
    high |= low
    return high
