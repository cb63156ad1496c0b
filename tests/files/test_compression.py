import bz2
import gzip
import lzma
import struct
import sys
import zlib

import pytest
import zstandard

import ckptds
from ckptds.storage import compression
from tests.files.formats import noise

TEXT = b"one\ntwo\nthree\n"
COMPRESSORS = pytest.mark.parametrize(
    ("suffix", "compress"),
    [(".gz", gzip.compress), (".zst", zstandard.compress), (".bz2", bz2.compress), (".xz", lzma.compress)],
)


@pytest.fixture(params=["quick", "required"])
def either_library(request, monkeypatch):
    """With the libraries that the files extra adds for speed, and without them."""
    if request.param == "required":
        for name in ("isal", "backports.zstd", "compression.zstd"):
            monkeypatch.setitem(sys.modules, name, None)
    for find in (finders := [compression._isal, compression._standard_zstd]):
        find.cache_clear()
    yield
    for find in finders:
        find.cache_clear()


@COMPRESSORS
def test_every_truncation_is_an_error(either_library, suffix, compress, write):
    first = compress(TEXT)
    whole = first + compress(TEXT)
    for size in set(range(len(whole))) - {len(first)}:
        with pytest.raises(ValueError, match=rf"a{suffix}: it is (truncated|damaged)"):
            list(ckptds.read_lines(write(whole[:size], f"a{suffix}")))


@COMPRESSORS
def test_empty_members_and_a_name_without_the_suffix_are_ordinary(either_library, suffix, compress, write):
    assert list(ckptds.read_lines(write(compress(b"") + compress(TEXT) + compress(b"")))) == ["one", "two", "three"]


@COMPRESSORS
def test_other_data_in_or_after_it_is_an_error(either_library, suffix, compress, write):
    for data in (TEXT, compress(TEXT) + b"left over after it"):
        with pytest.raises(ValueError, match="is damaged, or is not"):
            list(ckptds.read_lines(write(data, f"a{suffix}")))


def test_checksums_are_verified(either_library, write):
    zipped = bytearray(gzip.compress(TEXT))
    zipped[-5] ^= 1
    framed = bytearray(zstandard.ZstdCompressor(write_checksum=True).compress(TEXT))
    framed[-1] ^= 1
    for data in (zipped, framed):
        with pytest.raises(ValueError, match="is damaged"):
            list(ckptds.read_lines(write(data)))


def test_zstd_with_skippable_frames_and_a_long_window(either_library, write):
    parameters = zstandard.ZstdCompressionParameters(window_log=28, compression_level=1)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    skippable = struct.pack("<II", 0x184D2A50, 3) + b"abc"
    data = skippable + stream.compress(TEXT) + stream.flush() + skippable
    assert list(ckptds.read_lines(write(data, "a.zst"))) == ["one", "two", "three"]


def test_another_compression_is_named(write):
    with pytest.raises(ValueError, match="lz4"):
        list(ckptds.read_lines(write(b"\x04\x22\x4d\x18 and so on")))


@pytest.mark.parametrize("tail", [b"", b"\x07 is no kind of block"], ids=["truncated", "damaged"])
def test_every_line_before_the_damage_to_zstd_is_read(either_library, tail, write):
    lines = [noise(number, 100) for number in range(3000)]
    packer = zstandard.ZstdCompressor().compressobj()
    data = packer.compress("".join(f"{line}\n" for line in lines).encode())
    data += packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    assert list(ckptds.read_lines(write(data + tail), on_error="skip")) == lines


@pytest.mark.parametrize("tail", [b"", b"\x07 is no kind of block"], ids=["truncated", "damaged"])
def test_every_line_before_the_damage_is_read(either_library, tail, write):
    lines = [noise(number, 100) for number in range(700)]
    packer = zlib.compressobj(wbits=31)
    data = packer.compress("".join(f"{line}\n" for line in lines).encode()) + packer.flush(zlib.Z_SYNC_FLUSH)
    assert list(ckptds.read_lines(write(data + tail), on_error="skip")) == lines


def test_members_may_be_padded_and_may_meet_anywhere_in_a_read(either_library, write, monkeypatch):
    named = bytearray(gzip.compress(TEXT))
    named[3], named[10:10] = 8, b"a name\0"
    path = write(named + bytes(5) + named + named + bytes(3))
    for size in range(1, 60):
        monkeypatch.setattr(compression, "_PIECE", size)
        assert list(ckptds.read_lines(path)) == ["one", "two", "three"] * 3
