"""Looking up where records start and end, without loading the index."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ckptds.files.indexes.catalog import SLOT, Catalog, Shard, damaged, read_catalog, read_exactly, values_of
from ckptds.kernel.stage import Indices
from ckptds.storage.access import Access
from ckptds.storage.opening import open_stored
from ckptds.storage.stored import Stored
from ckptds.storage.tasks import side_by_side

T = TypeVar("T")

_LOCAL_GAP, _REMOTE_GAP = 2**11, 2**13
"""Slots that are at most this many bytes apart are read together."""
_SIZE = SLOT.itemsize
_PAIR = np.array([[0], [1]])


class Offsets:
    """The slots of some shards. If the index has been built again, they are found there by their checksums.

    It is not memory-mapped: on NFS, a new index in the place of a mapped one would kill the process.
    """

    def __init__(
        self, index: str, access: Access, catalog: Catalog, shards: Sequence[Shard], lost: Callable[[int], Exception]
    ) -> None:
        self._index, self._access, self._catalog, self._shards, self._lost = index, access, catalog, shards, lost
        self._lock = threading.Lock()
        self._opened: tuple[Stored, Indices] | None = None

    def bounds(self, files: Indices, records: Indices) -> tuple[Indices, Indices]:
        """The slot of each of these records, and the one after it."""

        def read(stored: Stored, starts: Indices) -> tuple[Indices, Indices]:
            slots = _pairs(stored, self._starts(starts, files) + records * _SIZE)
            values = values_of(slots, records + _PAIR, stored.where)
            return values[0], values[1]

        return self._patiently(read)

    def pieces(self, file: int, first: int, last: int) -> list[int]:
        """The slots from `first` to `last`, of a record in an unsorted archive."""
        shard = self._shards[file]

        def read(stored: Stored, starts: Indices) -> list[int]:
            if not shard.records < first < last <= shard.slots or (last - first) % 2:
                raise damaged(stored.where, "an offset is impossible")
            start = int(self._starts(starts, np.array([file]))[0]) + first * _SIZE
            slots = np.frombuffer(read_exactly(stored, start, (last - first) * _SIZE), SLOT)
            values: list[int] = values_of(slots, np.arange(first, last), stored.where).tolist()
            return values

        return self._patiently(read)

    def _starts(self, starts: Indices, files: Indices) -> Indices:
        if (found := starts[files]).min() < 0:
            raise self._lost(int(files[found.argmin()]))
        return found

    def _patiently(self, read: Callable[[Stored, Indices], T]) -> T:
        opened = self._open(None)
        try:
            return read(*opened)
        except OSError:  # Perhaps it has been replaced.
            return read(*self._open(opened))

    def _open(self, failed: tuple[Stored, Indices] | None) -> tuple[Stored, Indices]:
        with self._lock:
            if self._opened is None or self._opened is failed:
                stored = open_stored(self._index, self._access)
                catalog = read_catalog(stored, self._catalog)
                places = zip(catalog.shards, catalog.starts(), strict=False)
                found = {(shard.checksum, shard.slots): start for shard, start in places}
                starts = [found.get((shard.checksum, shard.slots), -1) for shard in self._shards]
                self._opened = stored, np.array(starts, np.int64)
            return self._opened


def _pairs(stored: Stored, places: Indices) -> Indices:
    """In two rows, the slots at these places in the file, and those that follow them."""
    order = places.argsort()
    ordered = places[order]
    apart = ordered[1:] - ordered[:-1] > (_REMOTE_GAP if stored.remote else _LOCAL_GAP)
    opens, closes = np.concatenate(([True], apart)), np.concatenate((apart, [True]))
    starts = ordered[opens]
    sizes = ordered[closes] + 2 * _SIZE - starts
    if stored.remote:
        ranges = zip(starts.tolist(), sizes.tolist(), strict=True)
        data = b"".join(side_by_side(lambda each: read_exactly(stored, *each), ranges))
    else:
        data = b"".join(map(stored.fetch, starts.tolist(), sizes.tolist()))
    if len(data) != sizes.sum():
        raise OSError(f"cannot read {stored.where}: it was cut short while it was being read.")
    slots, at = np.frombuffer(data, SLOT), np.empty_like(places)
    at[order] = (ordered - (starts - (sizes.cumsum() - sizes))[opens.cumsum() - 1]) // _SIZE
    pairs: Indices = slots[at + _PAIR]
    return pairs
