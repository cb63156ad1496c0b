import gzip
import lzma
import struct

import pytest
import zstandard

import ckptds

TEXT = b"one\ntwo\nthree\n"
COMPRESSORS = pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".zst", zstandard.compress)])


@COMPRESSORS
def test_every_truncation_is_an_error(suffix, compress, write):
    first = compress(TEXT)
    whole = first + compress(TEXT)
    for size in set(range(len(whole))) - {len(first)}:
        with pytest.raises(ValueError, match=rf"a{suffix}: it is (truncated|damaged)"):
            list(ckptds.read_lines(write(whole[:size], f"a{suffix}")))


@COMPRESSORS
def test_empty_members_and_a_name_without_the_suffix_are_ordinary(suffix, compress, write):
    assert list(ckptds.read_lines(write(compress(b"") + compress(TEXT) + compress(b"")))) == ["one", "two", "three"]


@COMPRESSORS
def test_other_data_in_or_after_it_is_an_error(suffix, compress, write):
    for data in (TEXT, compress(TEXT) + b"left over"):
        with pytest.raises(ValueError, match="is damaged, or is not"):
            list(ckptds.read_lines(write(data, f"a{suffix}")))


def test_checksums_are_verified(write):
    zipped = bytearray(gzip.compress(TEXT))
    zipped[-5] ^= 1
    framed = bytearray(zstandard.ZstdCompressor(write_checksum=True).compress(TEXT))
    framed[-1] ^= 1
    for data in (zipped, framed):
        with pytest.raises(ValueError, match="is damaged"):
            list(ckptds.read_lines(write(data)))


def test_zstd_with_skippable_frames_and_a_long_window(write):
    parameters = zstandard.ZstdCompressionParameters(window_log=28, compression_level=1)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    skippable = struct.pack("<II", 0x184D2A50, 3) + b"abc"
    data = skippable + stream.compress(TEXT) + stream.flush() + skippable
    assert list(ckptds.read_lines(write(data, "a.zst"))) == ["one", "two", "three"]


def test_another_compression_is_named(write):
    with pytest.raises(ValueError, match="xz"):
        list(ckptds.read_lines(write(lzma.compress(TEXT)), encoding="latin-1"))
