"""The `.idx` file that Megatron writes beside a `.bin` file of tokens.

After the magic come a version (8 bytes), a code for the dtype (1), and the lengths of two tables (8 each). Then come
each sequence's number of tokens (int32), each sequence's byte offset (int64), and each document's first sequence
(int64), with one more entry for the end. Numbers are little-endian. A multimodal index adds a byte for each sequence.
"""

import struct
from typing import Any

import numpy as np

from ckptds.errors import DataError
from ckptds.storage.stored import Stored

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
"""6 and 7 are floats, on whose widths the programs that write this format disagree."""


class MegatronIndex:
    """Looks entries up in the file, so that it takes no memory in proportion."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        _, _, code, self._sequences, bounds = _HEADER.unpack_from(stored.head)
        self.dtype: np.dtype[Any] = np.dtype(_DTYPES[code])
        self._offsets = _HEADER.size + 4 * self._sequences
        self._bounds = self._offsets + 8 * self._sequences
        # fairseq's index starts in the same way, and has no documents.
        self._whole = stored.size - (self._bounds + 8 * bounds) in (0, self._sequences)
        self._documents: int = max(bounds - 1, 0)

    @classmethod
    def of(cls, stored: Stored) -> "MegatronIndex | None":
        """None for a file of another kind."""
        if len(stored.head) < _HEADER.size:
            return None
        magic, version, code, _, _ = _HEADER.unpack_from(stored.head)
        return cls(stored) if magic == MAGIC and version == 1 and code in _DTYPES else None

    @property
    def tokens(self) -> int | None:
        """How many the `.bin` file should have, if the index says."""
        if not self._whole or not self._sequences:
            return None
        (length,) = self._read("<i", self._offsets - 4)
        return max(self._token_at(self._sequences - 1) + length, 0)

    @property
    def documents(self) -> int:
        if not self._whole:
            raise self._damaged("its size does not fit its tables")
        (covered,) = self._read("<q", self._bounds + 8 * self._documents) if self._documents else (0,)
        if covered != self._sequences:
            raise self._damaged("its documents do not cover its sequences")
        return self._documents

    def span(self, document: int, total: int) -> tuple[int, int]:
        """Where a document starts and ends, among `total` tokens."""
        first, after = self._read("<2q", self._bounds + 8 * document)
        if 0 <= first <= after <= self._sequences:
            start, end = (self._token_at(each) if each < self._sequences else total for each in (first, after))
            if 0 <= start <= end <= total:
                return start, end
        raise self._damaged(f"document {document} lies outside the tokens")

    def _token_at(self, sequence: int) -> int:
        return self._read("<q", self._offsets + 8 * sequence)[0] // self.dtype.itemsize

    def _read(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack(layout, self._stored.read(offset, struct.calcsize(layout)))

    def _damaged(self, problem: str) -> DataError:
        return DataError(f"read_tokens: {self._stored.where}: it is truncated or damaged, since {problem}.")
