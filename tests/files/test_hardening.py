"""Mutated files, with their checksums made valid again, end in elements or in our own errors.

CKPTDS_FUZZ_ROUNDS sets the number of mutants of each kind.
"""

import contextlib
import json
import os
import random
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from ckptds.errors import DataError
from ckptds.storage.records import RecordWriter
from tests.files.formats import (
    COMPRESSED,
    PARQUET,
    STREAMS,
    llmc_bytes,
    masked_crc,
    megatron_bytes,
    suffix_of,
    tar_bytes,
)

ROUNDS = int(os.environ.get("CKPTDS_FUZZ_ROUNDS", 150))
PIECES = [
    b"\0",
    b"\xff",
    b"\x80",
    b"\xff" * 9,
    b"7" * 11,
    b"-1",
    b" ",
    b"\n",
    b"\r",
    b'"',
    b",",
    b"x",
    b"L",
    b"S",
    b"1",
]


def mutants(data, *, resize=True):
    rng = random.Random(0)
    for _ in range(ROUNDS):
        mutant = bytearray(data)
        for _ in range(rng.randint(1, 4)):
            piece = rng.choice(PIECES) if rng.random() < 0.6 else rng.randbytes(rng.randint(1, 3))
            at = rng.randrange(len(mutant) + 1)
            mutant[at : at + (rng.randint(0, 4) if resize and rng.random() < 0.3 else len(piece))] = piece
        yield bytes(mutant if resize else mutant[: len(data)])


def outcome(dataset):
    """Reads it, and then resumes from where that ended. Says whether it was whole."""
    with iter(dataset) as iterator:
        try:
            whole = len(list(iterator)) >= 0
        except DataError:
            whole = False
        with contextlib.suppress(DataError):
            iterator.advance(100)
        iterator.restore_state(iterator.save_state())
    return whole


@pytest.mark.parametrize(
    "form", [*STREAMS[:4], *STREAMS[5:], *COMPRESSED[:2], *COMPRESSED[-2:], PARQUET], ids=suffix_of
)
def test_mutated_files(form, tmp_path, write):
    form.write(path := tmp_path / f"a{form.suffix}", range(5))
    results = []
    for mutant in mutants(path.read_bytes()):
        try:
            results.append(outcome(form.read(write(mutant, path.name)).ignore_errors()))
        except DataError:  # Before the first element.
            results.append(False)
    assert False in results


def test_tfrecord_framing_with_valid_checksums(write):
    results = set()
    for mutant in mutants(struct.pack("<Q", 5), resize=False):
        good = struct.pack("<Q", 2) + masked_crc(struct.pack("<Q", 2)) + b"ab" + masked_crc(b"ab")
        data = good + mutant + masked_crc(mutant) + b"hello" + masked_crc(b"hello") + good
        results.add(outcome(ckptds.read_tfrecord(write(data), max_record_bytes=2**70)))
    assert False in results


def test_json_arrays_are_read_as_the_json_module_reads_them(write):
    refused = 0
    for mutant in mutants(
        json.dumps([1, -2.5e3, 'a"]\\', {"b": [None, {}], "c": "some more text"}, [], True]).encode()
    ):
        try:
            expected = json.loads(mutant.decode())
        except ValueError:
            expected = None
        try:
            found = list(ckptds.read_json(write(mutant)))
        except DataError:
            found, refused = None, refused + 1
        assert found == expected, mutant
    assert 0 < refused < ROUNDS


def test_examples():
    record = next(iter(ckptds.read_tfrecord(Path(__file__).with_name("tensorflow") / "examples.tfrecord")))
    parsed = 0
    for mutant in mutants(record):
        with contextlib.suppress(DataError):
            assert all(array.ndim == 1 for array in ckptds.parse_example(mutant).values())
            parsed += 1
    assert 0 < parsed < ROUNDS


@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("part", [slice(0, 160), slice(120, 160), slice(512, 640), slice(1144, 1184)], ids=str)
def test_tar_headers_with_valid_checksums(tar_format, part, write):
    whole = tar_bytes([("n" * 110 + ".txt", b"1"), ("b.txt", b"2")], tar_format)[:4096]
    results = set()
    for mutant in mutants(whole[part], resize=False):
        data = bytearray(whole)
        data[part] = mutant
        for start in (0, 1024):
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
        results.add(outcome(ckptds.read_tar(write(data), max_record_bytes=2**70)))
    assert True in results


def test_npy_headers(tmp_path, write):
    np.save(path := tmp_path / "a.npy", np.arange(4, dtype="uint8"))
    refused = 0
    for mutant in mutants(path.read_bytes()):
        try:
            assert all(row.shape == (2,) for row in ckptds.read_tokens(write(mutant, "a.npy"), 2))
        except DataError:
            refused += 1
    assert refused


def test_llmc_headers(write):
    whole = llmc_bytes(np.arange(6, dtype="uint16"))
    results = set()
    for mutant in mutants(whole[:12], resize=False):
        with contextlib.suppress(DataError):
            results.add(len(list(ckptds.read_tokens(write(mutant + whole[12:]), 2, on_error="skip"))))
    assert 3 in results and max(results) == 3


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_megatron_indexes(on_error, write):
    data, index = megatron_bytes([[[1, 2], [3]], [[4]], [[5, 6]]])
    path, refused = write(data, "a.bin"), 0
    for mutant in mutants(index):
        write(mutant, "a.idx")
        try:
            assert all(each.nbytes <= len(data) for each in ckptds.read_tokens(path, None, on_error=on_error))
        except DataError:
            refused += 1
    assert 0 < refused < ROUNDS


def test_cache_headers_with_valid_checksums(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    dataset = Dataset.range(1).map(abs).cache(path := tmp_path / "cache")
    assert list(dataset) == [0]
    refused = 0
    for mutant in mutants(Dataset.load(path)._stage.open_file(0).header):
        writer = RecordWriter(path, mutant)
        writer.append(0)
        writer.commit()
        try:
            assert list(dataset) == [0]
        except ckptds.CheckpointError:
            refused += 1
    assert refused
