import array
import mmap

import msgpack
import numpy as np
import pytest
import xxhash

from ckptds.codec import decode, encode
from ckptds.codec.envelope import kind_of, seal, unseal, version_of
from ckptds.errors import CorruptBlobError
from tests.codec.forging import forge

BODY = msgpack.packb({"a": [1, 2]})
OPENERS = {
    "value": "decode",
    "tensor": "parse_tensor",
    "state": "restore_state",
    "dataset": "unwrap_dataset",
    "checkpoint": "CheckpointStore",
}


@pytest.mark.parametrize("kind", OPENERS)
def test_stock_msgpack_shows_kind_version_body_and_checksum(kind):
    blob = seal(kind, BODY)
    checksum = xxhash.xxh3_64_digest(blob[: blob.rindex(b"\xa8checksum")])
    version = 1 if kind in ("value", "tensor") else 2
    assert msgpack.unpackb(blob) == {"ckptds": kind, "version": version, "body": {"a": [1, 2]}, "checksum": checksum}
    assert (kind_of(blob), unseal(blob, kind)) == (kind, BODY)


@pytest.mark.parametrize("kind", OPENERS)
def test_every_kind_opens_in_version_1_and_none_in_version_0(kind):
    assert (unseal(forge(kind, BODY, 1), kind), version_of(forge(kind, BODY, 1))) == (BODY, 1)
    with pytest.raises(CorruptBlobError, match="malformed"):
        unseal(forge(kind, BODY, 0), kind)


def test_every_bit_flip_truncation_and_appended_byte_is_refused_as_damage():
    blob = seal("state", BODY)
    number = int.from_bytes(blob)
    flips = [(number ^ 1 << bit).to_bytes(len(blob)) for bit in range(8 * len(blob))]
    cuts = [blob[:end] for end in range(len(blob))] + [blob[start:] for start in range(1, len(blob))]
    for damaged in flips + cuts + [blob + bytes([byte]) for byte in range(256)] + [blob + blob]:
        for open_blob in (lambda blob: unseal(blob, "state"), kind_of):
            with pytest.raises(CorruptBlobError) as caught:
                open_blob(damaged)
            assert type(caught.value) is CorruptBlobError


@pytest.mark.parametrize(("kind", "opener"), OPENERS.items())
def test_a_blob_of_another_kind_names_what_opens_it(kind, opener):
    with pytest.raises(CorruptBlobError, match=opener):
        unseal(seal(kind, BODY), "dataset" if kind == "state" else "state")


@pytest.mark.parametrize("blob", [forge("value", BODY, 3), forge("novel", BODY)])
def test_a_newer_format_says_to_upgrade(blob):
    with pytest.raises(CorruptBlobError, match="upgrade ckptds"):
        decode(blob)


def test_any_bytes_like_object_is_taken():
    blob = encode("text")
    row = np.frombuffer(blob, np.uint8)
    with mmap.mmap(-1, len(blob)) as mapped:
        mapped.write(blob)
        holders = [bytearray(blob), memoryview(blob), array.array("B", blob), mapped, np.bytes_(blob)]
        holders += [row, row.view(np.int8), row[None], np.repeat(row, 2)[::2], row[::-1].copy()[::-1]]
        assert [decode(holder) for holder in holders] == ["text"] * len(holders)


@pytest.mark.parametrize("blob", ["text", None, 5, [1, 2], np.arange(3), np.array([b"a"], object), np.str_("a")])
def test_what_is_not_bytes_is_a_type_error(blob):
    with pytest.raises(TypeError, match="bytes-like"):
        decode(blob)


def test_an_empty_array_is_an_empty_blob():
    with pytest.raises(CorruptBlobError, match="empty"):
        decode(np.zeros((0, 2), np.uint8))
