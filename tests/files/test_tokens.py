import io
import lzma
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.files.formats import llmc_bytes, megatron_bytes, plain, state_at
from tests.helpers import restored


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
        (bytes(16), None, "pass dtype"),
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
        ("a.bin", None, "uint8", "Pass a length"),
        ("a.xz", 2, "uint8", "compressed"),
        ("a.bin.gz", 2, "uint8", "compressed"),
    ],
)
def test_bad_arguments_are_refused_at_once(name, length, dtype, message, write):
    with pytest.raises((TypeError, ValueError), match=message):
        ckptds.read_tokens(write(b"", name), length, dtype)


def lists(dataset):
    return [row.tolist() for row in dataset]


@pytest.mark.parametrize(
    ("dtype", "magic", "version"), [("uint16", 20240520, 1), ("uint32", 20240801, 7), ("uint32", 20240520, 1)]
)
def test_an_llmc_shard_gives_its_tokens_and_their_dtype(dtype, magic, version, write):
    tokens = np.arange(7, dtype=dtype)
    path = write(llmc_bytes(tokens, magic, version), "a.bin")
    for given in (None, dtype):
        assert plain(ckptds.read_tokens(path, 3, given)) == plain(tokens[:6].reshape(2, 3))
    with pytest.raises(ckptds.DataError, match=f"holds {dtype}, not uint8. Leave dtype out"):
        list(ckptds.read_tokens(path, 3, "uint8"))


DOCUMENTS = [[[1, 2], [3]], [], [[4]], [[], [5, 6, 7]]]
JOINED = [[1, 2, 3], [], [4], [5, 6, 7]]


@pytest.fixture
def megatron(write):
    def make(name, dtype="uint16"):
        data, index = megatron_bytes(DOCUMENTS, dtype)
        write(index, f"{name}.idx")
        return write(data, f"{name}.bin")

    return make


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_megatron_files_give_rows_or_documents(scheme, dtype, megatron):
    paths = [f"{scheme}{megatron(name, dtype)}" for name in "ab"]
    assert plain(ckptds.read_tokens(paths, 3)) == [(dtype, row) for row in [[1, 2, 3], [4, 5, 6]] * 2]
    documents = ckptds.read_tokens(paths, None)
    assert plain(documents) == [(dtype, each) for each in JOINED * 2]
    assert (len(documents), documents[-1].tolist()) == (8, JOINED[-1])
    shuffled = ckptds.unwrap_dataset(ckptds.wrap_dataset(documents.shuffle(seed=1)))
    assert (
        lists(restored(shuffled, state_at(shuffled, 3)))
        == lists(Dataset.from_sequence(JOINED * 2).shuffle(seed=1).map(np.array))[3:]
    )
    with pytest.raises(ckptds.DataError, match=f"says that it holds {dtype}, not uint8. Leave dtype out"):
        list(ckptds.read_tokens(paths, 3, "uint8"))


def test_another_index_beside_the_same_tokens_is_other_data(megatron, write):
    state = state_at(ckptds.read_tokens(path := megatron("a"), None), 1)
    write(megatron_bytes([[[1, 2, 3, 4]], [[5, 6, 7]]])[1], "a.idx")
    with pytest.raises(ckptds.MismatchError):
        restored(ckptds.read_tokens(path, None), state)


def test_an_idx_file_of_another_kind_and_the_sign_of_wide_tokens_do_not_matter(megatron, write):
    assert plain(ckptds.read_tokens(megatron("a", "int32"), 7, "uint32")) == [("uint32", [1, 2, 3, 4, 5, 6, 7])]
    write(bytes(100), "b.idx")
    assert lists(ckptds.read_tokens(write(b"\1\2", "b.bin"), 2, "uint8")) == [[1, 2]]


def test_bare_tokens_may_be_named_npy_or_follow_a_header_of_a_given_size(write):
    assert lists(ckptds.read_tokens(write(b"\1\0\2\0", "a.npy"), 2, "uint16")) == [[1, 2]]
    dataset = ckptds.read_tokens(path := write(b"PAR1!\1\0\2\0\3\0"), 1, "uint16", offset=5)
    assert lists(dataset) == [[1], [2], [3]]
    with pytest.raises(ckptds.MismatchError, match="offset=5"):
        restored(ckptds.read_tokens(path, 1, "uint16", offset=7), state_at(dataset, 1))
    with pytest.raises(ValueError, match="pass length and dtype"):
        ckptds.read_tokens(path, 1, offset=5)


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a/data.pkl", b"1")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zipped(), "torch.save"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "torch.save"),
        (pickle.dumps(np.arange(9)), "a pickle"),
        (struct.pack("<Q", 8) + b'{"a": 1}', "safetensors"),
        (lzma.compress(bytes(8)), "compressed with xz"),
        (megatron_bytes(DOCUMENTS)[1], "Give the .bin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_refused_unless_an_offset_says_that_it_is_tokens(data, message, write):
    with pytest.raises(ckptds.DataError, match=f"{message}.*offset=0"):
        list(ckptds.read_tokens(write(data), 1, "uint8", on_error="skip"))
    assert len(ckptds.read_tokens(write(data), 1, "uint8", offset=0)) == len(data)


def test_skipping_keeps_the_whole_rows_and_documents_of_truncated_files(megatron, write, caplog):
    tokens = np.arange(1, 8, dtype="uint16")
    cut = megatron("cut")
    cut.write_bytes(cut.read_bytes()[:-3])
    files = [tokens.tobytes(), npy(tokens), llmc_bytes(tokens)]
    paths = [*(write(data[:-3], f"{n}.bin") for n, data in enumerate(files)), write(npy(tokens)[:20], "a.npy"), cut]
    for path in paths:
        with pytest.raises(ckptds.DataError, match=rf'{path.name}: .*on_error="skip"'):
            len(ckptds.read_tokens(path, 2, "uint16"))
    dataset = ckptds.read_tokens(paths, 2, "uint16", on_error="skip")
    assert lists(dataset) == np.concatenate(list(dataset.batch(3))).tolist() == [[1, 2], [3, 4]] * 4
    assert len(caplog.messages) == 5
    assert lists(ckptds.read_tokens(cut, None, on_error="skip")) == JOINED[:3]
