from collections import UserDict, namedtuple

import numpy as np
import pytest

from ckptds import Dataset
from tests.helpers import read

Pair = namedtuple("Pair", "x y")


def batch_of(*elements):
    return next(iter(Dataset.from_sequence(elements).batch(len(elements))))


@pytest.mark.parametrize(
    ("elements", "dtype"),
    [
        ([1, 2], np.int64),
        ([True, False], bool),
        ([1, 2.5], np.float64),
        ([2**63, 1], np.uint64),
        ([2**63, -1], object),
        ([np.float16(1), np.float16(2)], np.float16),
        (["a\0", "bc"], object),
        ([b"a\0", b""], object),
        ([np.str_("a"), np.str_("bc")], object),
        ([None, 1], object),
        ([[1, 2], [3, 4]], np.int64),
        ([["a"], ["b"]], object),
        ([{1}, {2}], object),
    ],
)
def test_leaves_stack_without_loss(elements, dtype):
    batch = batch_of(*elements)
    assert (batch.dtype, batch.tolist(), batch.flags.writeable) == (dtype, elements, True)


def test_structure_is_kept_and_dicts_match_by_key():
    batch = batch_of({"a": Pair(1, 2), "b": ()}, {"b": (), "a": Pair(3, 4)})
    assert (type(batch["a"]), batch["a"].y.tolist(), batch["b"]) == (Pair, [2, 4], ())


@pytest.mark.parametrize(
    ("elements", "words"),
    [
        ([{"x": np.zeros(2)}, {"x": np.zeros(3)}], r"element\['x'\] has shape \(2,\).*\(3,\).*padded_batch"),
        ([{"x": 1}, {"y": 1}], r"keys \['x'\].*keys \['y'\]"),
        ([(1, 2), (1, 2, 3)], "tuple of 2.*tuple of 3"),
        ([1, (1,)], "a leaf.*tuple of 1"),
        ([np.uint64(2**63 + 1), np.int64(-1)], "int64 and uint64"),
    ],
)
def test_elements_that_do_not_stack_are_named(elements, words):
    with pytest.raises(ValueError, match=words):
        batch_of(*elements)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(40, dtype=np.float32).reshape(20, 2),
        np.arange(40).reshape(2, 20).T,
        np.arange(20, dtype=">i2"),
        np.arange(20).astype("U2"),
        np.arange(20).astype("datetime64[s]"),
        np.zeros(20, [("a", "i1"), ("b", "f4", 2)]),
    ],
)
@pytest.mark.parametrize(
    "between",
    [
        lambda ds: ds.shuffle().repeat(2).skip(1).shard(2, 1).take(17),
        lambda ds: ds.repeat(20).shuffle().shard(11, 3),
        lambda ds: ds.concatenate(ds).shard(3, 0).shuffle(),
        lambda ds: ds.batch(9).unbatch().shard(2, 0),
    ],
)
def test_gathered_batches_equal_those_stacked_one_by_one(array, between):
    ds = between(Dataset.zip(Dataset.from_tensor_slices(array), Dataset.range(20)))
    for fast, slow in zip(ds.batch(3), ds.map(lambda *row: row).batch(3), strict=True):
        assert [(leaf.dtype, leaf.shape) for leaf in fast] == [(leaf.dtype, leaf.shape) for leaf in slow]
        assert all(map(np.array_equal, fast, slow))


def test_padding_goes_by_leaf():
    ds = Dataset.from_sequence([{"ids": [], "words": ["a"], "n": 1}, {"ids": [7, 8], "words": ["b", "c"], "n": 2}])
    assert read(ds.padded_batch(2)) == [{"ids": [[0, 0], [7, 8]], "words": [["a", ""], ["b", "c"]], "n": [1, 2]}]
    [batch] = ds.padded_batch(2, {"ids": [3], "words": (None,), "n": ()}, {"ids": -1, "words": "?", "n": None})
    assert (batch["ids"].dtype, batch["ids"].tolist()) == (np.int64, [[-1, -1, -1], [7, 8, -1]])
    assert batch["words"].tolist() == [["a", "?"], ["b", "c"]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"padded_shapes": [1]}, "larger than the padded shape"),
        ({"padded_shapes": [2, 2]}, "does not fit"),
        ({"padding_values": -1}, "uint8"),
        ({"padding_values": 0.5}, "uint8"),
    ],
)
def test_padding_never_cuts_or_converts(options, words):
    with pytest.raises(ValueError, match=words):
        read(Dataset.from_tensors(np.ones(2, np.uint8)).padded_batch(1, **options))


def test_unbatch_takes_lists_passes_empty_batches_and_refuses_uneven_leaves():
    assert read(Dataset.from_sequence(["a b", "", "c"]).map(str.split).unbatch()) == ["a", "b", "c"]
    with pytest.raises(ValueError, match=r"unbatch.*element\[1\] has 1"):
        read(Dataset.from_tensors(([1, 2], [3])).unbatch())


def test_buckets_pad_to_their_boundary_and_flush_in_order():
    ds = Dataset.from_sequence([[4] * 4, [1], [2, 2], [3] * 3, [1]])
    assert read(ds.bucket_by_sequence_length(len, [3, 6], [2, 3, 1], pad_to_bucket_boundary=True)) == [
        [[1, 0], [2, 2]],
        [[1, 0]],
        [[4, 4, 4, 4, 0], [3, 3, 3, 0, 0]],
    ]
    assert read(ds.bucket_by_sequence_length(len, [3], [2, 3], drop_remainder=True)) == [[[1, 0], [2, 2]]]
    with pytest.raises(ValueError, match="below the last boundary"):
        read(ds.bucket_by_sequence_length(len, [3], [2, 2], pad_to_bucket_boundary=True))


@pytest.mark.parametrize(
    ("element", "collate", "error", "words"),
    [
        (UserDict(ids=[1]), lambda ds: ds.padded_batch(1), ValueError, "UserDict.*dict"),
        (UserDict(ids=[1]), lambda ds: ds.pack(2), ValueError, "UserDict.*dict"),
        (np.ma.array([1], mask=True), lambda ds: ds.batch(1), TypeError, "mask"),
        (np.ones(1, np.float16), lambda ds: ds.padded_batch(1, [2], -1e9), ValueError, "float16"),
    ],
)
def test_what_would_be_lost_without_a_word_is_refused(element, collate, error, words):
    with pytest.raises(error, match=words):
        read(collate(Dataset.from_sequence([element])))
