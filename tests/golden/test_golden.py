"""Everything that a release stored still opens, and continues the same stream."""

import shutil
from contextlib import nullcontext

import msgpack
import numpy as np
import pytest
import xxhash

import ckptds
from ckptds.kernel.description import all_operators
from tests.golden import pipelines
from tests.golden.pipelines import FOLDER, NEWEST, PIPELINES, WRAPPED_FUNCTIONS
from tests.helpers import read, restored


def versions(name):
    """The files of this name, oldest format first."""
    found = [folder / name for folder in (FOLDER, NEWEST) if (folder / name).exists()]
    assert found, f"There is no golden file {name}. Run: python -m tests.golden.write"
    return found


def recorded(name):
    return versions(f"{name}.txt")[0].read_text().splitlines()


def shown(source, count=None):
    return [ascii(element) for element in read(source, count)]


def blob(name):
    return versions(name)[0].read_bytes()


def test_every_operator_has_a_golden_state():
    assert {stage.tag for make in PIPELINES.values() for stage in make()._stage.walk()} == set(all_operators())


@pytest.mark.parametrize("name", PIPELINES)
def test_the_order_is_the_recorded_one_and_a_state_continues_it(name):
    expected = recorded(f"states/{name}")
    assert len(expected) > 5
    assert shown(PIPELINES[name](), 30) == expected
    for path in versions(f"states/{name}.state"):
        assert shown(restored(PIPELINES[name](), path.read_bytes()), 25) == expected[5:]
        found = ckptds.describe_state(path.read_bytes())
        assert (found["position"], f"v{found['format_version']}") == (5, path.parents[1].name)


@pytest.mark.parametrize("path", versions("adapted.state"))
def test_an_adapted_state_continues(path):
    assert shown(restored(pipelines.mixture(a=1, b=4, c=2), path.read_bytes())) == recorded("adapted")


def test_a_state_with_changed_files_continues():
    assert shown(restored(pipelines.shards("b.txt"), blob("changed_files.state"))) == recorded("changed_files")


def test_a_wrapped_dataset_and_a_standalone_state_open():
    for path in versions("wrapped.dataset"):
        assert shown(ckptds.unwrap_dataset(path.read_bytes(), functions=WRAPPED_FUNCTIONS)) == recorded("wrapped")
    for path in versions("standalone.state"):
        widens = path.parent == NEWEST and np.__version__.startswith("1.")  # There, 3 times an int32 is an int64.
        with pytest.warns(ckptds.CheckpointWarning, match="first elements") if widens else nullcontext():
            resumed = ckptds.resume(path.read_bytes(), functions=WRAPPED_FUNCTIONS)
        assert shown(resumed) == recorded("wrapped")[2:]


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


@pytest.mark.parametrize("folder", versions("store"))
def test_a_checkpoint_file_opens(folder):
    it = iter(pipelines.R)
    checkpoint = ckptds.CheckpointStore(folder).restore(it)
    assert (checkpoint.step, checkpoint.extra["w"].tolist(), next(it)) == (7, [[1, 0], [0, 1]], 5)


def test_a_checkpoint_of_named_objects_opens():
    pytest.importorskip("torch"), pytest.importorskip("jax")
    run, expected = pipelines.named(0), pipelines.named(3)
    assert ckptds.CheckpointStore(NEWEST / "named").restore(run).step == 3
    assert (next(run["data"]), repr(run["tree"]), run["counts"]) == (3, repr(expected["tree"]), {"a": 3})
    assert run["model"].weight.equal(expected["model"].weight)


def test_a_data_loaders_state_continues():
    pytest.importorskip("torch")
    unbroken, resumed = pipelines.data_loader(5), pipelines.data_loader(None)
    assert shown([*unbroken, *unbroken, *unbroken]) == recorded("data_loader")
    resumed.restore_state(blob("data_loader.state"))
    assert shown([*resumed, *resumed]) == recorded("data_loader")[5:]


def test_a_samplers_memory_comes_back():
    pytest.importorskip("torch")
    (resumed := pipelines.remembering_loader()).restore_state(blob("sampler_memory.state"))
    assert shown([*resumed, *resumed, *resumed]) == recorded("sampler_memory")


@pytest.mark.parametrize("cache", versions("filled.cache"))
def test_a_cache_file_is_used_as_it_is(cache, tmp_path):
    path = shutil.copy(cache, tmp_path / "cache")
    before = path.stat().st_ino
    assert read(pipelines.cached(path)) == list(range(0, 120, 3))
    assert path.stat().st_ino == before


def test_index_files_are_used_as_they_are(monkeypatch):
    monkeypatch.setattr("ckptds.files.indexes.opening.only_builder", None)
    lengths = [len(make()) for name, make in PIPELINES.items() if name.endswith("_by_index")]
    assert lengths == [12, 12, 12, 12, 6, 12, 12, 12]


def test_a_blob_from_a_newer_format_says_to_upgrade():
    document = msgpack.unpackb(blob("states/range.state"))
    assert document["version"] == 1
    head = msgpack.packb(document | {"version": 3})[: -len(msgpack.packb("checksum")) - 10]
    newer = head + msgpack.packb("checksum") + msgpack.packb(xxhash.xxh3_64_digest(head))
    with pytest.raises(ckptds.CorruptBlobError, match=r"(?i)upgrade"):
        restored(PIPELINES["range"](), newer)
