import struct
from pathlib import Path

import numpy as np
import pytest

import ckptds
from tests.files.formats import masked_crc, state_at, tfrecord_bytes
from tests.files.tensorflow.write import FEATURES, RAW
from tests.helpers import restored

WRITTEN = Path(__file__).with_name("tensorflow")


def test_reads_what_tensorflow_wrote():
    assert list(ckptds.read_tfrecord(WRITTEN / "raw.tfrecord")) == RAW
    assert tfrecord_bytes(RAW) == (WRITTEN / "raw.tfrecord").read_bytes()


@pytest.mark.parametrize("name", ["examples.tfrecord", "examples-gzip.tfrecord", "examples-zlib.tfrecord"])
def test_parses_the_examples_that_tensorflow_wrote(name):
    examples = list(ckptds.read_tfrecord(WRITTEN / name).map(ckptds.parse_example))
    assert [{name: array.tolist() for name, array in each.items()} for each in examples] == FEATURES
    dtypes = [(name, array.dtype) for name, array in examples[0].items()]
    assert dtypes == [("größe", np.int64), ("ids", np.int64), ("score", np.float32), ("text", object)]


def test_empty_examples_and_features_parse_and_a_sequence_example_is_refused():
    nothing, empties, sequence = ckptds.read_tfrecord(WRITTEN / "oddities.tfrecord")
    assert ckptds.parse_example(nothing) == {}
    parsed = ckptds.parse_example(np.frombuffer(empties, np.uint8))
    assert [(array.shape, array.dtype) for array in parsed.values()] == [((0,), np.float32), ((0,), object)]
    with pytest.raises(ValueError, match="SequenceExample"):
        ckptds.parse_example(sequence)
    with pytest.raises(ValueError, match=r"not a tf\.train\.Example"):
        ckptds.parse_example(b"plain text")
    with pytest.raises(TypeError, match="bytes-like"):
        ckptds.parse_example("text")


def test_every_bit_flip_is_an_error_and_only_one_in_a_payload_can_be_dropped(write):
    whole = tfrecord_bytes([b"ab", b"cd", b"ef"])
    for bit in range(18 * 8, 36 * 8):
        data = bytearray(whole)
        data[bit // 8] ^= 1 << bit % 8
        dataset = ckptds.read_tfrecord(write(data, "a.tfrecord"))
        iterator = restored(dataset, state_at(dataset, 1))
        with pytest.raises(ValueError, match=r"a.tfrecord, record 1 at offset 18: .*checksum"):
            next(iterator)
        if bit // 8 < 30:
            with pytest.raises(ValueError, match="checksum of its length"):
                list(dataset.ignore_errors())
        else:
            assert (iterator.advance(1), list(iterator)) == (1, [b"ef"])
            assert list(dataset.ignore_errors()) == [b"ab", b"ef"]


def test_every_truncation_inside_a_record_is_an_error(write):
    whole = tfrecord_bytes([b"ab", b""])
    for size in set(range(1, len(whole))) - {18}:
        with pytest.raises(ValueError, match="truncated"):
            list(ckptds.read_tfrecord(write(whole[:size])).ignore_errors())


def test_a_huge_length_with_a_valid_checksum_allocates_nothing(write):
    length = struct.pack("<Q", 2**60)
    path = write(length + masked_crc(length) + b"abc")
    with pytest.raises(ValueError, match="max_record_bytes"):
        list(ckptds.read_tfrecord(path))
    with pytest.raises(ValueError, match="truncated"):
        list(ckptds.read_tfrecord(path, max_record_bytes=10**30))


def test_a_length_that_looks_like_gzip_is_a_length(write):
    record = bytes(0x088B1F)
    assert list(ckptds.read_tfrecord(write(tfrecord_bytes([record])))) == [record]
