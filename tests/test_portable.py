from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest

import ckptds
from ckptds import CheckpointWarning, CorruptBlobError, Dataset, MismatchError, NotSerializableError
from tests.helpers import read, restored, run_python, state_at


def components(multiplier):
    arrays = np.arange(8), np.arange(24).reshape(8, 3), multiplier * np.arange(8)
    return Dataset.from_tensor_slices(arrays).batch(2).unbatch()


def rows(multiplier):
    return [(i, [3 * i, 3 * i + 1, 3 * i + 2], multiplier * i) for i in range(8)]


def scale(factor):
    return lambda x: x * factor


def test_a_wrapped_range_travels_as_an_array_to_another_process(tmp_path):
    np.save(tmp_path / "blob.npy", np.frombuffer(ckptds.wrap_dataset(Dataset.range(100)), np.uint8))
    code = """
        import sys, ckptds, numpy
        ds = ckptds.unwrap_dataset(numpy.load(sys.argv[1]))
        print(list(ds), ds.element_spec)
    """
    assert run_python(code, tmp_path / "blob.npy") == f"{list(range(100))} {Dataset.range(100).element_spec}\n"


def test_states_and_wrapped_datasets_are_plain_msgpack():
    assert "state" in str(msgpack.unpackb(state_at(components(1), 3, standalone=True)))
    assert "dataset" in str(msgpack.unpackb(ckptds.wrap_dataset(components(1))))


@pytest.mark.parametrize("position", range(9))
def test_a_plain_blob_of_other_data_is_refused_and_a_standalone_one_continues_its_own(position):
    it = components(20).iterator()
    with pytest.raises(MismatchError, match="from_tensor_slices"):
        it.restore_state(state_at(components(15), position))
    with pytest.warns(CheckpointWarning, match="saved dataset"):
        it.restore_state(state_at(components(15), position, standalone=True))
    blob = it.save_state()
    assert blob == state_at(components(15), position)
    assert read(it) == rows(15)[position:]
    it.restore_state(blob)
    assert read(it) == rows(15)[position:]
    it.reset()
    assert read(it) == rows(20)


def test_a_standalone_blob_takes_its_functions_from_the_iterator_and_only_unchanged():
    blob = state_at(Dataset.range(4).map(scale(2)), 2, standalone=True)
    with pytest.warns(CheckpointWarning):
        assert read(restored(Dataset.range(9).map(scale(3)).map(scale(2)), blob)) == [4, 6]
    with pytest.raises(MismatchError, match="unchanged"):
        restored(Dataset.range(4).map(scale(3)), blob)


def test_functions_come_only_from_the_list():
    blob = ckptds.wrap_dataset(Dataset.range(3).map(scale(2)).map(scale(5), 2).map(str))
    assert read(ckptds.unwrap_dataset(blob, functions=[scale(5), str, scale(7), scale(2)])) == ["0", "10", "20"]
    with pytest.raises(MismatchError, match="needs the function str"):
        ckptds.unwrap_dataset(blob, functions=[scale(2), scale(5)])
    with pytest.raises(MismatchError, match="unchanged"):
        ckptds.unwrap_dataset(blob, functions=[scale(2), str])


def test_functions_that_cannot_be_told_apart_are_never_guessed():
    def calling(iterator):
        return lambda _: next(iterator)

    first, second = calling(iter([1])), calling(iter([2]))
    with pytest.raises(NotSerializableError, match="told apart"):
        ckptds.wrap_dataset(Dataset.range(1).map(first).map(second))
    with pytest.raises(MismatchError, match="told apart"):
        ckptds.unwrap_dataset(ckptds.wrap_dataset(Dataset.range(1).map(first)), functions=[first, second])


def test_what_belongs_to_one_process_is_not_wrapped(tmp_path):
    class Foreign(list):
        pass

    with ThreadPoolExecutor(1) as executor:
        for ds, stage in [
            (Dataset.range(4).batch(2).distribute(2, 0), "distribute"),
            (Dataset.range(4).cache(tmp_path / "cache"), "cache"),
            (Dataset.from_sequence(Foreign()), "from_sequence"),
            (Dataset.range(4).map(abs, executor=executor), "map"),
        ]:
            with pytest.raises(NotSerializableError, match=stage):
                ckptds.wrap_dataset(ds)


def test_each_kind_of_blob_is_for_its_own_function():
    with pytest.raises(MismatchError, match="standalone=True"):
        ckptds.resume(state_at(Dataset.range(3), 1))
    with pytest.raises(CorruptBlobError):
        ckptds.unwrap_dataset(state_at(Dataset.range(3), 1))
    with pytest.raises(CorruptBlobError, match="unwrap_dataset"):
        restored(Dataset.range(3), ckptds.wrap_dataset(Dataset.range(3)))


def test_functions_that_differ_only_in_a_folder_are_told_apart():
    def under(root):
        return lambda name: f"{root}/{name}"

    first, second = under("/first"), under("/second")
    blob = ckptds.wrap_dataset(Dataset.range(1).map(first).map(second))
    assert list(ckptds.unwrap_dataset(blob, functions=[second, first])) == ["/second//first/0"]
    with pytest.raises(ckptds.MismatchError, match="several functions"):
        ckptds.unwrap_dataset(blob, functions=[first])
