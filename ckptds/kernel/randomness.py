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
_H = np.uint32
_HALF_MUL1, _HALF_MUL2 = _H(0x85EBCA6B), _H(0xC2B2AE35)  # MurmurHash3's.
_SORTED_BITS = 14
_FEISTEL_DOUBLE_ROUNDS = 4


def derive(*parts: Any) -> int:
    """A 64-bit key from ints, ASCII strings and tuples of them."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def seed_for(key: int, index: int) -> int:
    return xxhash.xxh3_128_intdigest(b"%d" % index, seed=key)


def generator_for(key: int, index: int) -> "np.random.Generator":
    return np.random.Generator(np.random.PCG64(seed_for(key, index)))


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
    keys = (draws(key, 0, 2 * _FEISTEL_DOUBLE_ROUNDS) >> _U(32)).astype(_H).reshape(-1, 2)
    values = _feistel(keys, length, indices)
    outside = np.flatnonzero(values >= length)
    while len(outside):  # Cycle walking: a bijection of a slightly longer range, applied until it lands in ours.
        values[outside] = walked = _feistel(keys, length, values[outside])
        outside = outside[walked >= length]
    return values


def _feistel(keys: NDArray[np.uint32], length: int, indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """A bijection of a near-square grid that covers `length`. Each half of an index fits in 32 bits, for speed."""
    bits = ((length - 1).bit_length() + 1) // 2
    rows = _H(((length - 1) >> bits) + 1)
    row, column = (indices >> bits).astype(_H), (indices & (1 << bits) - 1).astype(_H)
    for first, second in keys:
        column ^= _mixed(row, first) >> _H(32 - bits)
        shift = _mixed(column, second)
        row += shift - shift // rows * rows  # numpy vectorises `//` by a scalar, but not `%`.
        np.minimum(row, row - rows, out=row)
    return row.astype(np.int64) << bits | column


def _mixed(values: NDArray[np.uint32], key: np.uint32) -> NDArray[np.uint32]:
    mixed = values ^ key
    mixed *= _HALF_MUL1
    mixed ^= mixed >> _H(15)
    mixed *= _HALF_MUL2
    return mixed
