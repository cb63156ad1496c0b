"""The index file.

    mark     a blob of kind "index", which gives the format version
    slots    for each data file, where each record starts and where the last one ends, each with a check
    catalog  a packed value: the reader's arguments, and a `Shard` for each data file
    footer   where the catalog starts, and its checksum

Only the catalog is loaded, so a slot must vouch for itself: 48 of its bits are its value, and 16 a hash of that value
and of the slot's number among those of its file.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_digest

from ckptds.codec.envelope import LONGEST_HEAD, seal, starts_as, unseal
from ckptds.codec.values import pack_value, unpack_value
from ckptds.errors import CorruptBlobError, DataError
from ckptds.storage.stored import Stored
from ckptds.storage.urls import unsigned

MARK = seal("index", b"\xc0")
SLOT = np.dtype("<i8")
_FOOTER = struct.Struct("<Q8s")
_LARGEST_CATALOG = 2**30
_BLOCK = 2**20
_VALUE_BITS = np.uint64(48)
_VALUE_MASK = 2**48 - 1
_VALUE_FACTOR, _NUMBER_FACTOR = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)


class DamagedIndex(DataError):
    """The file starts as an index of this format does, so it is ours to write again."""


class Shard(NamedTuple):
    """What an index knows about one data file."""

    name: str = ""
    """Its path below the folder that all the patterns start with."""
    size: int = 0
    version: str = ""
    stamp: bytes = b""
    sample: bytes = b""
    records: int = 0
    """Bad ones included."""
    slots: int = 0
    """One more than `records`, unless it is an unsorted archive."""
    checksum: bytes = b""
    """Of the slots."""
    compressed: bool = False
    encoding: str = ""
    first_line: int = 0
    """The first record's line, if every later line is one record. Otherwise 0."""
    damage: str = ""
    """Why the file cannot be read beyond its last record."""
    settings: str = ""
    """A digest of the arguments that decide which records are bad."""
    checked: bool = False
    bad: bytes = b""
    """If it is checked, the numbers of its bad records, in order and as 64-bit integers."""

    @property
    def scattered(self) -> bool:
        """Its first slots then point to later ones, which hold the start and the end of each piece of a record."""
        return self.slots > self.records + 1

    @property
    def bad_records(self) -> NDArray[np.int64]:
        return np.frombuffer(self.bad, SLOT)


class Catalog(NamedTuple):
    op: str
    arguments: dict[str, Any]
    """Those that decide where records start."""
    patterns: str
    """A digest of the patterns that gave these files. Empty if the names are not enough to reach them."""
    exclude: list[str]
    shards: list[Shard]
    checksum: bytes = b""
    """As the footer has it."""

    def ending(self) -> bytes:
        """All that follows the slots."""
        packed = pack_value([*self[:4], [list(shard) for shard in self.shards]])
        return packed + _FOOTER.pack(self.starts()[-1], xxh3_64_digest(packed))

    def starts(self) -> list[int]:
        """Where each shard's slots start in the file, and where the last one's end."""
        starts = [len(MARK)]
        for shard in self.shards:
            starts.append(starts[-1] + shard.slots * SLOT.itemsize)
        return starts

    def numbers_of(self, paths: Sequence[str]) -> list[int | None]:
        """Each file's place among the shards. The data may have moved, so this tries each folder above the first."""
        numbers = {shard.name: number for number, shard in enumerate(self.shards)}
        names = list(map(unsigned, paths))
        best: list[int | None] = [None] * len(paths)
        for folder in ["", *(names[0][: end + 1] for end, letter in enumerate(names[0]) if letter == "/")]:
            found = [numbers.get(name.removeprefix(folder)) for name in names]
            if None not in found:
                return found
            best = min(best, found, key=lambda each: each.count(None))
        return best


def damaged(where: str, problem: str) -> DataError:
    return DamagedIndex(f"the index {where} is damaged: {problem}. Build it again with `ckptds index`, or delete it.")


def sealed(values: NDArray[np.int64], numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """The slots that hold these values at these places."""
    hashes = values.view(np.uint64) * _VALUE_FACTOR + (numbers + 1).view(np.uint64) * _NUMBER_FACTOR
    return (hashes >> _VALUE_BITS << _VALUE_BITS).view(np.int64) | values


def values_of(slots: NDArray[np.int64], numbers: NDArray[np.int64], where: str) -> NDArray[np.int64]:
    values = slots & _VALUE_MASK
    if (sealed(values, numbers) != slots).any():
        raise damaged(where, "an offset fails its check")
    return values


def read_catalog(stored: Stored, known: Catalog | None = None) -> Catalog:
    """`known` is returned as it is, if that is what the file holds."""
    _check_mark(stored)
    end = stored.size - _FOOTER.size
    start, checksum = _FOOTER.unpack(read_exactly(stored, end, _FOOTER.size)) if end >= len(MARK) else (0, b"")
    if not len(MARK) <= start < end <= start + _LARGEST_CATALOG:
        raise damaged(stored.where, "it is cut short")
    if known and known.checksum == checksum and known.starts()[-1] == start:
        return known
    if xxh3_64_digest(packed := read_exactly(stored, start, end - start)) != checksum:
        raise damaged(stored.where, "its checksum does not match")
    try:
        catalog = _parsed(unpack_value(packed), checksum)
    except CorruptBlobError:
        catalog = None
    if catalog is None or catalog.starts()[-1] != start:
        raise damaged(stored.where, "its list of files is malformed")
    return catalog


def _check_mark(stored: Stored) -> None:
    if stored.head.startswith(MARK):
        return
    if not starts_as(stored.head[:LONGEST_HEAD], "index"):
        raise DataError(f"{stored.where} is not an index of ckptds, and is left as it is. Give index= another path.")
    try:
        unseal(stored.head[: len(MARK)], "index")
    except CorruptBlobError as error:
        raise DataError(f"cannot read the index {stored.where}: {error} Or delete it, to have it built anew.") from None
    raise damaged(stored.where, "its start is malformed")


def _has_types(value: Any, types: list[type]) -> bool:
    return type(value) is list and list(map(type, value)) == types


def _parsed(value: Any, checksum: bytes) -> Catalog | None:
    if not _has_types(value, [str, dict, str, list, list]):
        return None
    op, arguments, patterns, exclude, rows = value
    types = list(map(type, Shard()))
    if not rows or not all(_has_types(row, types) for row in rows) or not _has_types(exclude, [str] * len(exclude)):
        return None
    shards = [Shard(*row) for row in rows]
    sound = all(map(_is_sound, shards)) and all(type(name) is str for name in arguments)
    sound = sound and (op == "read_tar" or not any(shard.scattered for shard in shards))
    return Catalog(op, arguments, patterns, exclude, shards, checksum) if sound else None


def _is_sound(shard: Shard) -> bool:
    if not 0 <= shard.records < shard.slots or not all(0 <= each < 2**62 for each in (shard.size, shard.first_line)):
        return False
    if not shard.name or "\0" in shard.name or len(shard.bad) % SLOT.itemsize or (shard.scattered and shard.compressed):
        return False
    bad = shard.bad_records
    return not shard.bad or bool(bad.min() >= 0 and bad.max() < shard.records and (np.diff(bad) > 0).all())


def read_exactly(stored: Stored, offset: int, count: int) -> bytes:
    """Those bytes, with none fetched ahead."""
    [data] = stored.read_each([offset], count)
    return data


def blocks_of(stored: Stored, start: int, shard: Shard) -> Iterator[bytes]:
    """A shard's slots, which begin at `start`."""
    end = start + shard.slots * SLOT.itemsize
    return (stored.read(offset, min(_BLOCK, end - offset)) for offset in range(start, end, _BLOCK))


def has_sound_slots(stored: Stored, start: int, shard: Shard) -> bool:
    checksum = xxh3_64()
    for block in blocks_of(stored, start, shard):
        checksum.update(block)
    return checksum.digest() == shard.checksum
