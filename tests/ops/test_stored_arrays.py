import tracemalloc

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.helpers import read, restored, state_at

ARRAYS = {
    "small rows": lambda: np.arange(300_000),
    "sampled": lambda: np.arange(4_200_000, dtype=">i4").reshape(4200, 10, 100),
    "records": lambda: np.arange(400_000).view([("a", "i8"), ("b", "i4", 2)]),
    "bytes": lambda: np.arange(70_000).astype("S16"),
}


@pytest.fixture(params=["h5py", "zarr"])
def stored(request, tmp_path):
    """Writes an array, and gives it back as the library opens it. An HDF5 file stays open for writing."""
    library = pytest.importorskip(request.param)
    if request.param == "zarr":
        yield lambda array: library.create_array(
            tmp_path / "array", data=array, chunks=(len(array) // 20, *array.shape[1:])
        )
    else:
        with library.File(tmp_path / "file.h5", "w") as file:
            yield lambda array: file.create_dataset("array", data=array)


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("name", ARRAYS)
def test_rows_batches_and_states_are_those_of_the_array_in_memory(stored, name, request):
    if name == "records" and "zarr" in request.node.name:
        pytest.skip("zarr has no arrays inside records")
    on_disk = stored(ARRAYS[name]())
    labels = np.arange(on_disk.shape[0])
    lazy, whole = (Dataset.from_tensor_slices({"x": x, "y": labels}) for x in (on_disk, on_disk[:]))
    if name == "bytes":
        whole = Dataset.from_tensor_slices({"x": on_disk[:].tolist(), "y": labels})
    for then in (lambda ds: ds, lambda ds: ds.shuffle(), lambda ds: ds.shuffle().batch(3), lambda ds: ds.batch(3)):
        first, expected = (next(iter(then(ds)))["x"] for ds in (lazy, whole))
        assert (type(first), np.asarray(first).dtype) == (type(expected), np.asarray(expected).dtype)
        assert repr(read(then(lazy), 3)) == repr(read(then(whole), 3))
    assert state_at(lazy, 2) == state_at(whole, 2)


def test_a_large_array_is_never_read_whole(stored):
    on_disk = stored(np.ones((5_000, 1000)))
    tracemalloc.start()
    try:
        ds = Dataset.from_tensor_slices(on_disk).shuffle().batch(4)
        assert next(restored(ds, state_at(ds, 1))).sum() == 4000
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()


def test_it_reaches_process_workers_and_a_wrapped_dataset(stored):
    rows = Dataset.from_tensor_slices(stored(np.arange(300_000)))
    parts = Dataset.partitioned(lambda i: rows.skip(10 * i).batch(2), 2, num_parallel_calls=1, executor="process")
    assert read(parts, 1) == [[0, 1, 10, 11]]
    assert read(ckptds.unwrap_dataset(ckptds.wrap_dataset(rows)), 2) == [0, 1]


def test_an_hdf5_file_may_be_closed_once_the_dataset_is_built(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "file.h5", "w") as file:
        ds = Dataset.from_tensor_slices(file.create_dataset("array", data=np.arange(300_000)))
    assert ds[299_999] == 299_999
