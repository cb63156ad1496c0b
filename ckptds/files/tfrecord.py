"""read_tfrecord.

A record is its length (8 bytes), a checksum of those (4), the payload, and a checksum of that (4). Numbers are
little-endian, and a checksum is CRC-32C, rotated and offset.
"""

import io
import struct
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Hole, Run
from ckptds.core.extras import require_extra
from ckptds.core.layout import Snapshot
from ckptds.files.compression import open_content
from ckptds.files.errors import DataError
from ckptds.files.sequential import ParsingReader, StreamCursor, file_layout
from ckptds.files.storage import Stored

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_FRAMING = _HEADER.size + _CHECKSUM.size
_MASK_OFFSET = 0xA282EAD8
_KNOWN_HEADERS = 4096


def _masked(crc: int) -> int:
    """A checksum as it is stored."""
    return ((crc >> 15 | crc << 17) + _MASK_OFFSET) & 0xFFFFFFFF


def _unmasked(stored: NDArray[np.uint32]) -> list[int]:
    rotated = stored - np.uint32(_MASK_OFFSET)
    crcs: list[int] = (rotated << np.uint32(15) | rotated >> np.uint32(17)).tolist()
    return crcs


class ReadTfrecord(ParsingReader):
    op = "read_tfrecord"
    layout = file_layout("offset", "record")

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _TfrecordCursor(self, ctx, state)


class _TfrecordCursor(StreamCursor[ReadTfrecord]):
    def start(self, state: Snapshot) -> None:
        self._crc: Callable[[bytes], int] = require_extra("google_crc32c", "files", self.stage.op).value
        self._lengths: dict[bytes, int] = {}
        """Headers that have been verified. Lengths recur, and a look-up is cheaper than a checksum."""
        super().start(state)

    def enter(self, stored: Stored) -> None:
        # Some lengths are spelled like the magic number of a compressed file.
        self.stream = stored.buffered() if self._is_header(stored.head[: _HEADER.size]) else open_content(stored)

    def _is_header(self, header: bytes) -> bool:
        return len(header) == _HEADER.size and _masked(self._crc(header[:8])) == _HEADER.unpack(header)[1]

    def _learn(self, header: bytes) -> int | None:
        """The length in a header, if that is sound and within the limit."""
        if not self._is_header(header) or (length := int(_HEADER.unpack(header)[0])) > self.stage.max_record_bytes:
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
            raise self.too_large(self._place, f"the record, of {_HEADER.unpack(header)[0]} bytes,")
        cause = "The file is damaged" if self.count else "This is not a TFRecord file, or it is damaged"
        if not self.count and header[0] == 0x78 and int.from_bytes(header[:2]) % 31 == 0:
            cause = "The file seems to be compressed with ZLIB. Write it with GZIP instead"
        raise self.error(self._place, f"the checksum of its length does not match. {cause}.")

    def seek_boundary(self, offset: int) -> bool:
        if self.stream.seek(offset) != offset:
            return False
        header = self.stream.read(_HEADER.size)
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

    def leave(self) -> None:
        super().leave()
        self._verified: Iterator[bytes] = iter(())
        """Payloads that the stream has gone past, and the cursor has not."""

    def records(self) -> Run:
        while True:
            for payload in self._verified:
                self.offset += len(payload) + _FRAMING
                self.count += 1
                yield payload
            if not (header := self.stream.read(_HEADER.size)):
                return
            record = self._read_one(header)
            self._verified = iter(self._read_buffered())
            yield record

    def _read_one(self, header: bytes) -> bytes | Hole:
        length = self._length(header)
        payload, checksum = self.read_claimed(length), self.stream.read(_CHECKSUM.size)
        if len(checksum) < _CHECKSUM.size:
            raise self.truncated(self._place)
        sound = _masked(self._crc(payload)) == _CHECKSUM.unpack(checksum)[0]
        record = payload if sound else self.bad_record(self._place, "its checksum does not match. The file is damaged.")
        self.offset += length + _FRAMING
        self.count += 1
        return record

    def _read_buffered(self) -> list[bytes]:
        """The sound records that lie whole in the stream's buffer. Whatever stops this is left to `_read_one`."""
        try:
            block = self.stream.peek()
        except (OSError, DataError):  # The buffer was empty. The error belongs to the next record.
            return []
        payloads, seams = [], []
        read, known = io.BytesIO(block).read, self._lengths.get
        header = read(_HEADER.size)
        while (length := known(header) or self._learn(header)) is not None:
            payloads.append(read(length))
            seams.append(seam := read(_FRAMING))  # This record's checksum, and the next one's header.
            header = seam[4:]
        if seams and len(seams[-1]) < _FRAMING:
            del payloads[-1], seams[-1]
        found, expected = list(map(self._crc, payloads)), _unmasked(np.frombuffer(b"".join(seams), "<u4")[::4])
        if found != expected:
            del payloads[next(i for i, crc in enumerate(found) if crc != expected[i]) :]
        self.stream.seek(self.offset + sum(map(len, payloads)) + _FRAMING * len(payloads))
        return payloads

    def pass_records(self, count: int) -> int:
        read, seek = self.stream.read, self.stream.seek
        passed = 0
        for payload in islice(self._verified, min(count, sys.maxsize)):
            self.offset += len(payload) + _FRAMING
            self.count += 1
            passed += 1
        while passed < count and (header := read(_HEADER.size)):
            end = self.offset + self._length(header) + _FRAMING
            if seek(end) != end:
                raise self.truncated(self._place)
            self.offset = end
            self.count += 1
            passed += 1
        return passed
