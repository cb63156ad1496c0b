"""Everything that a release stored still opens, and continues the same stream."""

import shutil

import msgpack
import numpy as np
import pytest
import xxhash

import ckptds
from ckptds.core.stage import OPERATORS
from tests.golden import pipelines
from tests.golden.pipelines import FOLDER, PIPELINES, WRAPPED_FUNCTIONS
from tests.helpers import read, restored


def recorded(name):
    return (FOLDER / f"{name}.txt").read_text().splitlines()


def shown(source, count=None):
    return [ascii(element) for element in read(source, count)]


def blob(name):
    return (FOLDER / name).read_bytes()


def test_every_operator_has_a_golden_state():
    assert {stage.tag for make in PIPELINES.values() for stage in make()._stage.walk()} == set(OPERATORS)


@pytest.mark.parametrize("name", PIPELINES)
def test_the_order_is_the_recorded_one_and_a_state_continues_it(name):
    expected = recorded(f"states/{name}")
    assert len(expected) > 5
    assert shown(PIPELINES[name](), 30) == expected
    assert shown(restored(PIPELINES[name](), blob(f"states/{name}.state")), 25) == expected[5:]
    assert ckptds.describe_state(blob(f"states/{name}.state"))["position"] == 5


def test_an_adapted_state_continues():
    assert shown(restored(pipelines.mixture(a=1, b=4, c=2), blob("adapted.state"))) == recorded("adapted")


def test_a_wrapped_dataset_and_a_standalone_state_open():
    assert shown(ckptds.unwrap_dataset(blob("wrapped.dataset"), functions=WRAPPED_FUNCTIONS)) == recorded("wrapped")
    assert shown(ckptds.resume(blob("standalone.state"), functions=WRAPPED_FUNCTIONS)) == recorded("wrapped")[2:]


@pytest.mark.parametrize(("number", "expected"), list(enumerate(pipelines.tensors())))
def test_a_tensor_opens_and_is_still_written_as_the_same_bytes(number, expected):
    array = ckptds.parse_tensor(blob(f"tensors/{number}.tensor"))
    assert array.dtype == expected.dtype
    assert np.array_equal(array, expected)
    assert ckptds.serialize_tensor(expected) == blob(f"tensors/{number}.tensor")


def test_values_open():
    decoded, expected = ckptds.codec.decode(blob("values.value")), pipelines.values()
    assert repr(decoded) == repr(expected)
    assert list(map(type, decoded["scalars"])) == list(map(type, expected["scalars"]))


def test_a_checkpoint_file_opens():
    it = iter(pipelines.R)
    checkpoint = ckptds.CheckpointStore(FOLDER / "store").restore(it)
    assert (checkpoint.step, checkpoint.extra["w"].tolist(), next(it)) == (7, [[1, 0], [0, 1]], 5)


def test_a_cache_file_is_used_as_it_is(tmp_path):
    path = shutil.copy(FOLDER / "filled.cache", tmp_path / "cache")
    before = path.stat().st_ino
    assert read(pipelines.cached(path)) == list(range(0, 120, 3))
    assert path.stat().st_ino == before


def test_a_blob_from_a_newer_format_says_to_upgrade():
    document = msgpack.unpackb(blob("states/range.state"))
    assert document["version"] == 1
    head = msgpack.packb(document | {"version": 2})[: -len(msgpack.packb("checksum")) - 10]
    newer = head + msgpack.packb("checksum") + msgpack.packb(xxhash.xxh3_64_digest(head))
    with pytest.raises(ckptds.CorruptBlobError, match=r"(?i)upgrade"):
        restored(PIPELINES["range"](), newer)
