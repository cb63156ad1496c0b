"""A stored file as a stream of its content, decompressed if it is gzip or zstd."""

import io
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ckptds.core.extras import require_extra
from ckptds.files.errors import DataError
from ckptds.files.paths import base_name
from ckptds.files.storage import RawStream, Stored

Decompressor: TypeAlias = Callable[[io.BufferedReader, str], Iterator[bytes]]

_BLOCK_SIZE = 2**16
# zstandard cannot cap its output, so its input is fed in pieces that cannot grow past 32 MiB.
_ZSTD_PIECE = 1024
_ZSTD_WINDOW = 2**31  # What `zstd --long=31` needs.


def _damaged(where: str, kind: str, error: Exception) -> DataError:
    return DataError(f"cannot read {where}: it is damaged, or is not {kind} data ({error}). Copy or write it again.")


def _truncated(where: str, kind: str) -> DataError:
    return DataError(
        f"cannot read {where}: it is truncated, since its {kind} data stops short. Copy or write it again."
    )


def _gzip(file: io.BufferedReader, where: str) -> Iterator[bytes]:
    import gzip
    import zlib

    if not file.peek(1):
        raise _truncated(where, "gzip")
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as content:
            while block := content.read1(_BLOCK_SIZE):
                yield block
    except EOFError:
        raise _truncated(where, "gzip") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise _damaged(where, "gzip", error) from None


def _zstd(file: io.BufferedReader, where: str) -> Iterator[bytes]:
    """Goes frame by frame, because the library's own stream reader takes a truncated frame for the end."""
    zstandard = require_extra("zstandard", "files", f"reading {where}")
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
    frame = decompressor.decompressobj()
    try:
        while piece := (frame.eof and frame.unused_data) or file.read1(_ZSTD_PIECE):
            if frame.eof:
                frame = decompressor.decompressobj()
            if block := frame.decompress(piece):
                yield block
    except zstandard.ZstdError as error:
        raise _damaged(where, "zstd", error) from None
    if not frame.eof:
        raise _truncated(where, "zstd")


_FORMATS: list[tuple[bytes, tuple[str, ...], Decompressor]] = [
    (b"\x1f\x8b\x08", (".gz", ".tgz", ".gzip"), _gzip),
    (b"\x28\xb5\x2f\xfd", (".zst", ".tzst", ".zstd"), _zstd),
]
_UNSUPPORTED = {b"\xfd7zXZ\x00": "xz", b"PK\x03\x04": "zip", b"\x04\x22\x4d\x18": "lz4", b"BZh91AY&SY": "bzip2"}


def open_content(stored: Stored) -> io.BufferedReader:
    """Seeking in the result stops at the end of the content. In a compressed file it reads all that it passes."""
    name = base_name(stored.path).lower()
    for magic, suffixes, decompressor in _FORMATS:
        if stored.head.startswith(magic) or name.endswith(suffixes):
            return io.BufferedReader(_Decompressed(stored, decompressor), _BLOCK_SIZE)
    for magic, kind in _UNSUPPORTED.items():
        if stored.head.startswith(magic):
            raise DataError(f"cannot read {stored.where}: it is a {kind} file. Unpack it, or use gzip or zstd.")
    return stored.buffered()


class _Decompressed(RawStream):
    def __init__(self, stored: Stored, decompressor: Decompressor) -> None:
        self._file = stored.buffered()
        self._where = stored.where
        self._decompressor = decompressor
        self._rewind()

    def _rewind(self) -> None:
        self._file.seek(0)
        self._blocks = self._decompressor(self._file, self._where)
        self._block = memoryview(b"")
        self._error: BaseException | None = None
        self.position = 0

    def _take(self, count: int) -> memoryview:
        if self._error is not None:  # A generator that has raised would pass for one that has ended.
            raise self._error
        if not self._block:
            try:
                self._block = memoryview(next(self._blocks, b""))
            except BaseException as error:
                self._error = error
                raise
        data, self._block = self._block[:count], self._block[count:]
        self.position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self.position)[whence]
        if offset < self.position:
            self._rewind()
        while self.position < offset and self._take(offset - self.position):
            pass
        return self.position

    def close(self) -> None:
        self._file.close()
        super().close()
