import io
import tracemalloc

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.files.formats import plain


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_rows_have_random_access_and_batch_like_an_array(scheme, write):
    tokens = np.arange(100, dtype="uint16")
    paths = [
        write(tokens[:42].tobytes(), "a.bin"),
        write(b"", "b.bin"),
        write(npy(tokens[:3]), "c.npy"),
        write(npy(tokens[42:].astype(">u2")), "d.npy"),
    ]
    rows = np.concatenate([tokens[:40], tokens[42:98]]).reshape(-1, 4)
    dataset = ckptds.read_tokens([f"{scheme}{path}" for path in paths], 4, np.uint16)
    assert plain(dataset) == plain(rows)
    assert (len(dataset), dataset[-1].tolist()) == (24, rows[-1].tolist())
    for build in (lambda ds: ds.batch(7), lambda ds: ds.shuffle(seed=3).repeat(2).batch(5)):
        assert plain(build(dataset)) == plain(build(Dataset.from_tensor_slices(rows)))


def test_rows_are_writable_arrays_of_their_own(write):
    dataset = ckptds.read_tokens(write(npy(np.arange(4)), "a.npy"), 2)
    for element in (*dataset, *dataset.batch(2)):
        assert type(element) is np.ndarray
        element[...] = -1
    assert [row.tolist() for row in dataset] == [[0, 1], [2, 3]]


def test_a_huge_file_is_not_read(tmp_path):
    with open(path := tmp_path / "a.bin", "wb") as file:
        file.truncate(2**33)
    tracemalloc.start()
    batch = next(iter(ckptds.read_tokens(path, 1024, "uint16").shuffle().batch(4)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.shape == (4, 1024)
    assert peak < 20_000_000


def test_more_files_than_stay_open(write):
    paths = [write(bytes([number] * 4), f"{number}.bin") for number in range(200)]
    rows = ckptds.read_tokens(paths, 2, "uint8").shuffle()
    assert sorted(int(row[0]) for row in rows) == sorted([*range(200)] * 2)


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        (npy(np.arange(4))[:-8], None, "is truncated"),
        (npy(np.arange(4))[:20], None, "no valid .npy header"),
        (npy(np.arange(4)) * 2, None, "other data after"),
        (bytes(16), "uint8", "name it .bin"),
        (npy(np.zeros((2, 2))), None, "not a flat array"),
        (npy(np.array([None, 1])), None, "not a flat array"),
        (npy(np.arange(4, dtype="int32")), "uint16", "holds int32, not uint16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_npy_file_is_named(data, dtype, message, write):
    with pytest.raises(ValueError, match=f"a.npy: .*{message}"):
        list(ckptds.read_tokens(write(data, "a.npy"), 2, dtype))


def test_files_must_agree_on_their_dtype(write):
    paths = [write(npy(np.arange(4, dtype=dtype)), f"{dtype}.npy") for dtype in ("int32", "int64")]
    with pytest.raises(ValueError, match=r"int64\.npy holds int64, but .*int32\.npy holds int32"):
        list(ckptds.read_tokens(paths, 2))


@pytest.mark.parametrize(
    ("name", "length", "dtype", "message"),
    [
        ("a.bin", 2, None, "Pass dtype"),
        ("a.bin", 0, "uint8", "length must be at least 1"),
        ("a.bin", 2, object, "type of numbers"),
        ("a.bin", 2, "nope", "numpy dtype"),
        ("a.bin.gz", 2, "uint8", "compressed"),
    ],
)
def test_bad_arguments_are_refused_at_once(name, length, dtype, message, write):
    with pytest.raises((TypeError, ValueError), match=message):
        ckptds.read_tokens(write(b"", name), length, dtype)
