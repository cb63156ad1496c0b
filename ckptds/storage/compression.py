"""A stored file as a stream of its content, decompressed if it is gzip, zstd, bzip2 or xz.

A damaged file gives all the content that precedes the damage, and then raises. That must not depend on buffers or on
the library in use, since the records before the damage are part of the stream.
"""

import io
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

from ckptds.common.extras import require_extra
from ckptds.errors import DataError
from ckptds.storage.paths import base_name
from ckptds.storage.stored import RawStream, Stored

_PIECE = 2**16
"""Compressed bytes that are read at a time."""
_BLOCK_SIZE = 2**17
# zstandard cannot cap its output, so its input is fed in slices that cannot grow past 64 MiB.
_ZSTD_SLICE = 2048
_ZSTD_WINDOW_BITS = 31  # What `zstd --long=31` needs.

_Fed: TypeAlias = Generator[bytes, None, bytes]
"""What comes of some input, in blocks of bounded size. It returns the input that follows the member's end."""


class _Decoder(NamedTuple):
    """A library's way through a file of members, each compressed on its own."""

    new_member: Callable[[], Any]
    """Makes an object with `eof`."""
    feed: Callable[[Any, bytes], _Fed]
    errors: tuple[type[Exception], ...]
    padding: bytes = b"\0"
    """May follow a member."""


class Compression(NamedTuple):
    name: str
    magic: bytes
    """A pattern for a file's first bytes."""
    suffixes: tuple[str, ...]
    decoder: Callable[[str, bool], _Decoder]
    """From the file's name for messages, and whether to be careful rather than quick."""


def _feed_zlib(member: Any, data: bytes) -> _Fed:
    while True:
        yield (block := member.decompress(data, _BLOCK_SIZE))
        data = member.unconsumed_tail
        if member.eof or (not data and len(block) < _BLOCK_SIZE):
            return bytes(member.unused_data)


def _feed_buffering(member: Any, data: bytes) -> _Fed:
    yield member.decompress(data, _BLOCK_SIZE)
    while not (member.eof or member.needs_input):
        yield member.decompress(b"", _BLOCK_SIZE)
    return bytes(member.unused_data)


def _feed_zstd(member: Any, data: bytes) -> _Fed:
    for start in range(0, len(data), _ZSTD_SLICE):
        if block := member.decompress(data[start : start + _ZSTD_SLICE]):
            yield block
        if member.eof:
            return bytes(member.unused_data) + data[start + _ZSTD_SLICE :]
    return b""


@cache
def _isal() -> Any:
    try:
        from isal import isal_zlib
    except ImportError:  # It comes with the files extra, which gzip does not require.
        return None
    return isal_zlib


def _deflate(window_bits: int, where: str, careful: bool) -> _Decoder:
    import zlib

    library = zlib if careful else _isal() or zlib
    return _Decoder(partial(library.decompressobj, window_bits), _feed_zlib, (library.error,))


@cache
def _standard_zstd() -> Any:
    """Python's own module, which can cap its output and is therefore faster here than zstandard."""
    try:
        return import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    except ImportError:  # The backport comes with the files extra, and zstandard alone is enough.
        return None


def _zstd(where: str, careful: bool) -> _Decoder:
    """Goes frame by frame, because zstandard's own stream reader takes a truncated frame for the end."""
    zstandard = require_extra("zstandard", "files", f"reading {where}")
    if not careful and (zstd := _standard_zstd()):
        options = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
        return _Decoder(partial(zstd.ZstdDecompressor, options=options), _feed_buffering, (zstd.ZstdError,), b"")
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**_ZSTD_WINDOW_BITS)
    return _Decoder(decompressor.decompressobj, _feed_zstd, (zstandard.ZstdError,), b"")


def _bzip2(where: str, careful: bool) -> _Decoder:
    import bz2

    return _Decoder(bz2.BZ2Decompressor, _feed_buffering, (OSError,))


def _xz(where: str, careful: bool) -> _Decoder:
    import lzma

    return _Decoder(partial(lzma.LZMADecompressor, lzma.FORMAT_XZ), _feed_buffering, (lzma.LZMAError,))


_COMPRESSIONS = [
    Compression("gzip", rb"\x1f\x8b\x08", (".gz", ".tgz", ".gzip"), partial(_deflate, 31)),
    Compression("zstd", rb"\x28\xb5\x2f\xfd", (".zst", ".tzst", ".zstd"), _zstd),
    Compression("bzip2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", (".bz2", ".tbz2", ".tbz"), _bzip2),
    Compression("xz", rb"\xfd7zXZ\x00", (".xz", ".txz"), _xz),
]
ZLIB = Compression("zlib", rb"\x78[\x01\x5e\x9c\xda]", (), partial(_deflate, 15))
"""Its first bytes are common in other files, so only a format that expects it asks for it."""
_UNSUPPORTED = {b"PK\x03\x04": "zip", b"\x04\x22\x4d\x18": "lz4"}


def compression_by_name(path: str) -> Compression | None:
    name = base_name(path).lower()
    return next((each for each in _COMPRESSIONS if name.endswith(each.suffixes)), None)


def compression_of(stored: Stored) -> Compression | None:
    """By the file's first bytes, or else by its name."""
    by_magic = (each for each in _COMPRESSIONS if re.match(each.magic, stored.head))
    return next(by_magic, None) or compression_by_name(stored.path)


def open_content(stored: Stored, compression: Compression | None = None) -> io.BufferedReader:
    """Seeking in the result stops at the end of the content. In a compressed file it reads all that it passes."""
    if compression := compression or compression_of(stored):
        return io.BufferedReader(_Decompressed(stored, compression), _BLOCK_SIZE)
    for magic, kind in _UNSUPPORTED.items():
        if stored.head.startswith(magic):
            raise DataError(f"cannot read {stored.where}: it is a {kind} file. Unpack it, or use gzip or zstd.")
    return stored.buffered()


class _Broken(Exception):
    """The compressed data stops short, or else the library gave `__cause__`."""


def _decode(file: io.BufferedReader, decoder: _Decoder, bytewise: range) -> Iterator[bytes]:
    """The content. Pieces that start at an offset in `bytewise` are fed one byte at a time."""
    offset = file.seek(0)
    member, feed = decoder.new_member(), decoder.feed
    while piece := file.read(_PIECE):
        step = 1 if offset in bytewise else _PIECE
        offset += len(piece)
        try:
            for start in range(0, len(piece), step):
                data = piece[start : start + step]
                while data:
                    if member.eof:
                        if not (data := data.lstrip(decoder.padding)):
                            break
                        member = decoder.new_member()
                    data = yield from feed(member, data)
        except decoder.errors as error:
            raise _Broken from error
    if not member.eof:
        raise _Broken


def _content(file: io.BufferedReader, compression: Compression, where: str) -> Iterator[bytes]:
    given = 0
    try:
        for block in filter(None, _decode(file, compression.decoder(where, False), range(0))):
            given += len(block)
            yield block
        return
    except _Broken as broken:
        # A call that fails takes its output with it. So start again, and take small steps near the damage.
        end = file.tell()
        bytewise = range(end - 2 * _PIECE, end) if broken.__cause__ else range(0)
    try:
        for block in _decode(file, compression.decoder(where, True), bytewise):
            if len(block) > given:
                yield block[given:]
            given = max(given - len(block), 0)
    except _Broken as broken:
        kind, cause = compression.name, broken.__cause__
        problem = f"damaged, or is not {kind} data ({cause})" if cause else f"truncated: its {kind} data stops short"
        raise DataError(f"cannot read {where}: it is {problem}.") from None


class _Decompressed(RawStream):
    def __init__(self, stored: Stored, compression: Compression) -> None:
        self._file = stored.buffered()
        self._where = stored.where
        self._compression = compression
        self._rewind()

    def _rewind(self) -> None:
        self._blocks = _content(self._file, self._compression, self._where)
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
        offset += (0, self.position, 0)[whence]
        if whence == os.SEEK_END:
            while self._take(_BLOCK_SIZE):
                pass
            offset += self.position
        if offset < self.position:
            self._rewind()
        while self.position < offset and self._take(offset - self.position):
            pass
        return self.position

    def close(self) -> None:
        self._file.close()
        super().close()
