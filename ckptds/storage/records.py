"""The file that holds a saved dataset or a cache: checksummed elements, readable in any order.

    mark     a blob of kind "records", which gives the format version
    frames   the header, then each element: a packed value, and its XXH3-64 seeded with the frame's number
    index    where each frame starts, and where the last one ends
    footer   the number of elements, where the index starts, the digest, and a checksum of those three

The index needs no checksum of its own: a wrong offset leads to bytes that fail the frame's.
"""

import contextlib
import os
import struct
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any, BinaryIO

from xxhash import xxh3_64_digest, xxh3_128

from ckptds.codec.envelope import seal, unseal_span
from ckptds.codec.spans import BLOCK_SIZE, FileSpan, whole_file
from ckptds.codec.values import pack_value, unpack_value
from ckptds.errors import CorruptBlobError
from ckptds.storage.atomic import AtomicFile

_MARK = seal("records", b"\xc0")
_CHECKSUM_SIZE = 8
_OFFSET = struct.Struct("<Q")
_FRAME_BOUNDS = struct.Struct("<QQ")
_FOOTER = struct.Struct("<QQ16s")
# In sequence, the index is read a page at a time, so that the file is not asked for two distant ranges each time.
_PAGE_FRAMES = 8192
_LONGEST_STRIDE = 8


class RecordWriter:
    """Writes a record file, which appears at `path` only on `commit`."""

    def __init__(self, path: str | os.PathLike[str], header: object) -> None:
        import tempfile  # Slow to import, and few programs get here.

        packed_header = pack_value(header)
        self._file = AtomicFile(path)
        self._offsets = bytearray()
        # Offsets overflow to here: beside the file, because the system's temporary folder is often memory.
        self._index = tempfile.SpooledTemporaryFile(BLOCK_SIZE, dir=str(self._file.path.parent))  # noqa: SIM115
        self._close_index = weakref.finalize(self, _close_quietly, self._index)
        self._digest = xxh3_128()
        self._frames = 0
        self._size = len(_MARK)
        self._file.write(_MARK)
        self._write_frame(packed_header)

    def append(self, element: object) -> None:
        """Add an element. If it cannot be encoded nothing changes; if it cannot be written the file is discarded."""
        self._write_frame(pack_value(element))

    def commit(self) -> None:
        try:
            self._file.write(b"")  # Says why, if the file is no longer open.
            self._index.write(self._offsets + _OFFSET.pack(self._size))
            self._index.seek(0)
            while block := self._index.read(BLOCK_SIZE):
                self._file.write(block)
            footer = _FOOTER.pack(self._frames - 1, self._size, self._digest.digest())
            self._file.write(footer + xxh3_64_digest(footer))
            self._file.commit()
        finally:
            self.discard()

    def discard(self) -> None:
        self._file.discard()
        self._close_index()

    def _write_frame(self, packed: bytes) -> None:
        checksum = xxh3_64_digest(packed, self._frames)
        try:
            self._file.write(packed)
            self._file.write(checksum)
            self._offsets += _OFFSET.pack(self._size)
            if len(self._offsets) >= BLOCK_SIZE:
                self._index.write(self._offsets)
                self._index.flush()  # Left in a buffer, they would be written again by a forked child.
                self._offsets.clear()
            self._digest.update(checksum)
            self._size += len(packed) + _CHECKSUM_SIZE
            self._frames += 1
        except BaseException:
            self.discard()  # Frames and index may now disagree.
            raise


def _close_quietly(index: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing flushes, which fails on a full disk. Nobody will read those bytes.
        index.close()


class RecordFile:
    """Reads a record file from any thread. It owns `file`, and closes it even if opening fails.

    `digest` is a checksum of the header and every element, taken when they were written. `read_at(offset, count)` is
    a way to read the same file without buffering or locking, for elements that are not wanted in sequence.
    """

    def __init__(self, file: BinaryIO, name: str, read_at: Callable[[int, int], bytes] | None = None) -> None:
        self.name = name
        self._file = file
        self._lock = threading.Lock()
        self._read_at = read_at
        self._page = (-1, b"")
        self._last = self._streak = 0
        try:
            self._span = whole_file(file)
            self._count, self._index_start, self.digest = self._read_ends()
            self.header = self._read_alone(0)
        except BaseException:
            file.close()
            raise

    def __len__(self) -> int:
        return self._count

    def read(self, index: int) -> Any:
        """Return a new copy of element `index`, counted from 0."""
        if not 0 <= index < self._count:
            raise IndexError(f"{self.name} has {self._count} records, so there is no record {index}.")
        number = int(index) + 1
        self._streak = self._streak + 1 if 0 < number - self._last <= _LONGEST_STRIDE else 0
        self._last = number
        if self._streak < 3:
            return self._read_alone(number)
        page, slot = divmod(number, _PAGE_FRAMES)
        held, offsets = self._page
        if held != page:
            start = self._index_start + page * _PAGE_FRAMES * _OFFSET.size
            offsets = (self._read_at or self._read_buffered)(start, (_PAGE_FRAMES + 1) * _OFFSET.size)
            self._page = page, offsets
        bounds = offsets[slot * _OFFSET.size : slot * _OFFSET.size + _FRAME_BOUNDS.size]
        return self._read_frame(number, bounds, self._read_buffered)

    def _read_alone(self, number: int) -> Any:
        read = self._read_at or self._read_buffered
        return self._read_frame(number, read(self._index_start + number * _OFFSET.size, _FRAME_BOUNDS.size), read)

    def _read_buffered(self, offset: int, count: int) -> bytes:
        with self._lock:
            return FileSpan(self._file, range(offset, offset + count)).tobytes()

    def close(self) -> None:
        self._file.close()

    def _read_ends(self) -> tuple[int, int, bytes]:
        try:
            unseal_span(self._span, "records")
        except CorruptBlobError as error:
            raise type(error)(f"cannot read {self.name}: {error}") from None
        tail = self._span[len(_MARK) :][-_FOOTER.size - _CHECKSUM_SIZE :].tobytes()
        footer, checksum = tail[: _FOOTER.size], tail[_FOOTER.size :]
        if checksum == xxh3_64_digest(footer):
            count, index_start, digest = _FOOTER.unpack(footer)
            if index_start + (count + 2) * _OFFSET.size + len(tail) == len(self._span):
                return count, index_start, digest
        raise CorruptBlobError(
            f"cannot read {self.name}: the file is cut short, or its end is damaged. Copy or write it again."
        )

    def _read_frame(self, number: int, bounds: bytes, read: Callable[[int, int], bytes]) -> Any:
        start, end = _FRAME_BOUNDS.unpack(bounds) if len(bounds) == _FRAME_BOUNDS.size else (0, 0)
        in_bounds = len(_MARK) <= start < end <= self._index_start
        frame = memoryview(read(start, end - start) if in_bounds else b"")
        try:
            packed = frame[:-_CHECKSUM_SIZE]
            if frame[-_CHECKSUM_SIZE:] != xxh3_64_digest(packed, number):
                raise CorruptBlobError("it is damaged: its checksum does not match. Copy or write the file again.")
            return unpack_value(packed)
        except CorruptBlobError as error:
            what = f"record {number - 1}" if number else "the header"
            raise type(error)(f"cannot read {what} of {self.name}: {error}") from None
