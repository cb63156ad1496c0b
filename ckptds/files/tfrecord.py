"""read_tfrecord.

A record is its length (8 bytes), a checksum of those (4), the payload, and a checksum of that (4). Numbers are
little-endian, and a checksum is CRC-32C, rotated and offset.
"""

import struct
from collections.abc import Callable
from typing import Any

from ckptds.core.context import Context
from ckptds.core.cursor import Cursor, Run
from ckptds.core.extras import require_extra
from ckptds.core.layout import Snapshot
from ckptds.files.compression import open_content
from ckptds.files.sequential import ParsingReader, StreamCursor, file_layout
from ckptds.files.storage import Stored

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_FRAMING = _HEADER.size + _CHECKSUM.size
_MASK_OFFSET = 0xA282EAD8
_KNOWN_HEADERS = 4096
_SHORT = 2**16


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
        if len(header) != _HEADER.size:
            return False
        crc = self._crc(header[:8])
        return bool(((crc >> 15 | crc << 17) + _MASK_OFFSET) & 0xFFFFFFFF == _HEADER.unpack(header)[1])

    @property
    def _place(self) -> str:
        return f"record {self.count} at offset {self.offset}"

    def _length(self, header: bytes) -> int:
        if len(header) < _HEADER.size:
            raise self.truncated(self._place)
        if not self._is_header(header):
            cause = "The file is damaged" if self.count else "This is not a TFRecord file, or it is damaged"
            if not self.count and header[0] == 0x78 and int.from_bytes(header[:2]) % 31 == 0:
                cause = "The file seems to be compressed with ZLIB. Write it with GZIP instead"
            raise self.error(self._place, f"the checksum of its length does not match. {cause}.")
        length: int = _HEADER.unpack(header)[0]
        if length > self.stage.max_record_bytes:
            raise self.too_large(self._place, f"the record, of {length} bytes,")
        if len(self._lengths) < _KNOWN_HEADERS:
            self._lengths[header] = length
        return length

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

    def records(self) -> Run:
        read, known, crc_of, unpack = self.stream.read, self._lengths.get, self._crc, _CHECKSUM.unpack
        while header := read(12):
            length = known(header) or self._length(header)
            payload = read(length) if length < _SHORT else self.read_claimed(length)
            try:
                (expected,) = unpack(read(4))
            except struct.error:
                raise self.truncated(self._place) from None
            crc = crc_of(payload)
            record: Any = payload
            if ((crc * 0x100000001 >> 15) + _MASK_OFFSET) & 0xFFFFFFFF != expected:  # The product holds it twice over.
                record = self.bad_record(self._place, "its checksum does not match. The file is damaged.")
            self.offset += length + _FRAMING
            self.count += 1
            yield record

    def pass_records(self, count: int) -> int:
        read, seek = self.stream.read, self.stream.seek
        passed = 0
        while passed < count and (header := read(_HEADER.size)):
            end = self.offset + (self._lengths.get(header) or self._length(header)) + _FRAMING
            if seek(end) != end:
                raise self.truncated(self._place)
            self.offset = end
            self.count += 1
            passed += 1
        return passed
