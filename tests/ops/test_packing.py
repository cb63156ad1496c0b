import numpy as np
import pytest

from ckptds import CheckpointWarning, Dataset, MismatchError
from tests.helpers import Counting, read, restored, state_at


def documents(lengths):
    """Document i holds the token i + 1."""
    return Dataset.from_sequence([np.full(length, i + 1, np.int32) for i, length in enumerate(lengths)])


def test_concat_joins_cuts_and_pads():
    ds = documents([2, 0, 5, 2])
    assert read(ds.pack(4, pad_value=-1)) == [[1, 1, 3, 3], [3, 3, 3, 4], [4, -1, -1, -1]]
    assert read(ds.pack(4, drop_remainder=True)) == [[1, 1, 3, 3], [3, 3, 3, 4]]
    assert {row.dtype for row in ds.pack(4)} == {np.dtype(np.int32)}


def test_segments_number_the_pieces_of_a_row():
    assert read(documents([2, 3]).pack(4, segments=True)) == [
        ([1, 1, 2, 2], [1, 1, 2, 2], [0, 1, 0, 1]),
        ([2, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]),
    ]


@pytest.mark.parametrize("mode", ["concat", "fit"])
def test_dicts_are_packed_leaf_by_leaf(mode):
    ds = Dataset.from_sequence([{"ids": [1, 2], "labels": [3, 4]}, {"labels": [6], "ids": [5]}])
    packed = ds.pack(4, mode=mode, pad_value={"ids": 0, "labels": -100})
    assert read(packed) == [{"ids": [1, 2, 5, 0], "labels": [3, 4, 6, -100]}]


@pytest.mark.parametrize(
    ("document", "words"),
    [(np.zeros((2, 2)), "1-D"), ("text", "1-D"), ({"a": [1], "b": [1, 2]}, "one length"), (np.ones(1, "u1"), "uint8")],
)
def test_a_bad_document_is_named(document, words):
    with pytest.raises(ValueError, match=words):
        read(Dataset.from_sequence([document]).pack(4, pad_value=-1))


@pytest.mark.parametrize(("mean", "sigma"), [(4.0, 1.0), (5.0, 1.0), (5.5, 1.2), (6.5, 1.5)])
def test_fit_keeps_documents_whole_loses_nothing_and_pads_little(mean, sigma):
    lengths = np.random.default_rng(0).lognormal(mean, sigma, 4000).astype(int)
    rows = np.stack(list(documents(lengths).pack(1024, mode="fit")))
    assert np.array_equal(np.bincount(rows.ravel(), minlength=4001)[1:], lengths)
    rows_of = np.bincount(np.concatenate([np.unique(row) for row in rows]), minlength=4001)[1:]
    assert np.array_equal(rows_of, -(-lengths // 1024))
    assert np.mean(rows == 0) < 0.03


@pytest.mark.parametrize("mode", ["concat", "fit"])
def test_packing_resumes_at_every_row_from_a_small_state_after_a_short_replay(mode):
    tokenize = Counting(lambda x: np.full(x * 7 % 11, x))
    ds = Dataset.range(400).map(tokenize).pack(6, mode=mode)
    whole, it = read(ds), ds.iterator()
    for position in range(len(whole) + 1):
        blob, tokenize.calls = it.save_state(), 0
        again = restored(ds, blob, verify=False)
        assert len(blob) < 500
        assert tokenize.calls <= (1 if mode == "concat" else 90)
        assert read(again, 70) == whole[position : position + 70]
        next(it, None)


@pytest.mark.parametrize("mode", ["concat", "fit"])
def test_an_edited_tokenizer_is_refused_if_the_replay_does_not_arrive(mode):
    def pipeline(length, token):
        return Dataset.range(50).map(lambda _: np.full(length, token)).pack(4, mode=mode)

    blob = state_at(pipeline(7, 1), 3)
    with pytest.raises(MismatchError, match="pack"):
        restored(pipeline(6, 1), blob)
    with pytest.warns(CheckpointWarning):
        assert read(restored(pipeline(7, 2), blob)) == read(pipeline(7, 2))[3:]
