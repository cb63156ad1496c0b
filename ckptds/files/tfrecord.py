"""read_tfrecord.

A record is its length (8 bytes), a checksum of those (4), the payload, and a checksum of that (4). Numbers are
little-endian, and a checksum is CRC-32C, rotated and offset.
"""

import io
import re
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptds.common.extras import require_extra
from ckptds.errors import DataError
from ckptds.files.parsing import BadRecord, StreamParser
from ckptds.files.sequential import Reader, file_layout
from ckptds.storage.compression import ZLIB, open_content
from ckptds.storage.stored import Stored

_HEADER = struct.Struct("<QI")
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_FRAMING = _HEADER.size + _CHECKSUM.size
_MASK_OFFSET = 0xA282EAD8
_KNOWN_HEADERS = 4096
_RESET = 0x9BE09BAB
"""The four bytes whose CRC-32C is 0. So is that of any bytes followed by `their CRC ^ _RESET`."""


def _masked(crc: int) -> int:
    """A checksum as it is stored."""
    return ((crc >> 15 | crc << 17) + _MASK_OFFSET) & 0xFFFFFFFF


def _bounds(block: bytes) -> list[int]:
    """Where the whole records in a block start, going by their lengths, and where the last one ends."""
    bounds, end, length_at = [0], 0, _LENGTH.unpack_from
    with suppress(struct.error, OverflowError):  # Past the end of the block.
        while True:
            end += length_at(block, end)[0] + _FRAMING
            bounds.append(end)
    return bounds if end <= len(block) else bounds[:-1]


def _make_resetting(records: NDArray[np.uint8], edges: NDArray[np.intp]) -> None:
    """Rewrite the checksums so that any run of sound records has a CRC of 0. Then one call verifies them all."""
    words = np.ndarray(len(records) - 3, "<u4", records, strides=1)  # One at each byte.
    places = np.concatenate([edges[:-1] + _LENGTH.size, edges[1:] - _CHECKSUM.size])
    rotated = words[places] - np.uint32(_MASK_OFFSET)
    words[places] = (rotated << 15 | rotated >> 17) ^ np.uint32(_RESET)


class ReadTfrecord(Reader):
    op = "read_tfrecord"
    layout = file_layout("offset", "record")

    def parser(self, stored: Stored) -> "TfrecordParser":
        return TfrecordParser(self, stored)


class TfrecordParser(StreamParser[ReadTfrecord]):
    def __init__(self, reader: ReadTfrecord, stored: Stored) -> None:
        self._crc: Callable[[Any], int] = require_extra("google_crc32c", "files", reader.op).value
        self._lengths: dict[bytes, int] = {}
        """Headers that have been verified. Lengths recur, and a look-up is cheaper than a checksum."""
        self._verified: Iterator[tuple[int, int]] = iter(())
        """The records that the stream has gone past, and the parser has not: where they start and end in a block."""
        self._block, self._block_offset = b"", 0
        self._scratch = np.empty(0, np.uint8)
        """Room for a copy of a block. New memory for each would cost more than the checksums."""
        super().__init__(reader, stored)

    def open_stream(self, stored: Stored) -> io.BufferedReader:
        if self._is_header(stored.head[: _HEADER.size]):  # Some lengths are spelled like a compressed file's start.
            return stored.buffered()
        return open_content(stored, ZLIB if re.match(ZLIB.magic, stored.head) else None)

    def _is_header(self, header: bytes) -> bool:
        return len(header) == _HEADER.size and _masked(self._crc(header[:8])) == _HEADER.unpack(header)[1]

    def _learn(self, header: bytes) -> int | None:
        """The length in a header, if that is sound and within the limit."""
        if not self._is_header(header) or (length := int(_HEADER.unpack(header)[0])) > self.reader.max_record_bytes:
            return None
        if len(self._lengths) < _KNOWN_HEADERS:
            self._lengths[header] = length
        return length

    @property
    def _place(self) -> str:
        return f"record {self.count} at offset {self.offset}"

    def _length(self, header: bytes) -> int:
        if len(header) < _HEADER.size:
            raise self.truncated(self._place)
        if (length := self._lengths.get(header) or self._learn(header)) is not None:
            return length
        if self._is_header(header):
            length = _HEADER.unpack(header)[0]
            problem = self.too_large(f"the record, of {length} bytes,")
            raise self.refused_record(self._place, problem, partial(self._pass_one, length))
        cause = "The file is damaged" if self.count else "This is not a TFRecord file, or it is damaged"
        raise self.error(self._place, f"the checksum of its length does not match. {cause}.")

    def seek_boundary(self, offset: int) -> bool:
        if self.stream.seek(offset) != offset:
            return False
        try:
            header = self.stream.read(_HEADER.size)
        except DataError:  # The compressed data breaks off here, which is for the next read to report.
            header = b""
        self.stream.seek(offset)
        return not header or self._is_header(header) or self._follows_record(offset)

    def _follows_record(self, offset: int) -> bool:
        """Before a damaged header. A run may have stopped there, and must fail there again rather than in a restore."""
        position = 0
        self.stream.seek(0)
        while position < offset and self._is_header(header := self.stream.read(_HEADER.size)):
            position += _HEADER.unpack(header)[0] + _FRAMING
            self.stream.seek(min(position, offset))
        return position == offset

    def jump(self, offset: int, count: int = 0) -> None:
        self._verified = iter(())
        super().jump(offset, count)

    def record_at(self, offset: int, count: int = 0) -> bytes:
        self.jump(offset, count)
        return self._read_one(self.stream.read(_HEADER.size))

    def records(self) -> Iterator[bytes]:
        while True:
            block, block_offset = self._block, self._block_offset
            for start, end in self._verified:
                self.offset = block_offset + end
                self.count += 1
                yield block[start + 12 : end - 4]
            if not (header := self.stream.read(_HEADER.size)):
                return
            record = self._read_one(header)
            self._verify_buffered()
            yield record

    def _read_one(self, header: bytes) -> bytes:
        length = self._length(header)
        payload, checksum = self.read_claimed(length), self.stream.read(_CHECKSUM.size)
        if len(checksum) < _CHECKSUM.size:
            raise self.truncated(self._place)
        sound = _masked(self._crc(payload)) == _CHECKSUM.unpack(checksum)[0]
        error = (
            None if sound else self.error(self._place, "its checksum does not match. The file is damaged.", BadRecord)
        )
        self.offset += length + _FRAMING
        self.count += 1
        if error:
            raise error
        return payload

    def _pass_one(self, length: int) -> None:
        end = self.offset + length + _FRAMING
        if self.stream.seek(min(end, 2**62)) != end:
            raise self.truncated(self._place)
        self.offset = end
        self.count += 1

    def _verify_buffered(self) -> None:
        """Take the sound records that lie whole in the stream's buffer. Whatever stops this is left to `_read_one`."""
        try:
            block = self.stream.peek()
        except (OSError, DataError):  # The buffer was empty. The error belongs to the next record.
            return
        if len(bounds := _bounds(block)) == 1:
            return
        if len(self._scratch) < len(block):
            self._scratch = np.empty(len(block), np.uint8)
        records, edges = self._scratch[: bounds[-1]], np.fromiter(bounds, np.intp, len(bounds))
        records[:] = np.frombuffer(block, np.uint8, len(records))
        _make_resetting(records, edges)
        largest = self.reader.max_record_bytes + _FRAMING
        if self._crc(records) or (len(records) > largest and np.diff(edges).max() > largest):
            stop = next(a for a, b in pairwise(bounds) if b - a > largest or self._crc(records[a:b]))
            del bounds[bounds.index(stop) + 1 :]
        self._verified, self._block, self._block_offset = pairwise(bounds), block, self.offset
        self.stream.seek(self.offset + bounds[-1])

    def pass_records(self, count: int) -> int:
        passed = 0
        for _, end in islice(self._verified, min(count, sys.maxsize)):
            self.offset = self._block_offset + end
            self.count += 1
            passed += 1
        while passed < count and (header := self.stream.read(_HEADER.size)):
            self._pass_one(self._length(header))
            passed += 1
        return passed
