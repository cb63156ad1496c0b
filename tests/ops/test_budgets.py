"""`batch_by_size`, the options of `padded_batch` and `pack`, and a new length for `pack`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptds import Dataset, MismatchError
from ckptds.testing import run_core_tests
from tests.helpers import read, restored, state_at

CLIPS = Dataset.range(1, 231).map(lambda i: np.full(1 + i * 37 % 23, i, np.int32))


def ids(batches):
    return sorted(row[0] for batch in batches for row in batch)


@pytest.mark.parametrize("padded", [True, False])
def test_batches_are_a_greedy_cut_of_each_sorted_block_in_a_new_order_each_epoch(padded):
    def cost(sizes):
        return len(sizes) * max(sizes) if padded else sum(sizes)

    expected, sizes = [], [len(clip) for clip in CLIPS]
    for first in range(0, 230, 100):
        expected.append([[]])
        for size in sorted(sizes[first : first + 100]):
            if expected[-1][-1] and cost([*expected[-1][-1], size]) > 20:
                expected[-1].append([])
            expected[-1][-1].append(size)
    ds = CLIPS.batch_by_size(len, 20, buffer_size=100, padded=padded, collate=lambda clips: list(map(len, clips)))
    found = iter(read(ds))
    for block in expected:
        own = [next(found) for _ in block]
        assert sorted(own) == sorted(block) != own
    assert [23] in expected[0] and next(found, None) is None
    assert read(ds) != read(ds.iterator(epoch=1))


def test_batches_are_padded_and_the_state_is_a_mark():
    audio = Dataset.range(5000).shuffle().map(lambda i: {"wave": np.ones(100 + i % 900, np.float32), "id": i})
    ds = audio.batch_by_size(lambda clip: len(clip["wave"]) / 100, 40.5)
    assert all(batch["wave"].size <= 4050 and batch["wave"].dtype == np.float32 for batch in ds.take(30))
    assert len(state_at(ds, 200)) < 1000
    run_core_tests(lambda: CLIPS.take(50).batch_by_size(len, 40, buffer_size=16).repeat(2).shuffle(3))


@pytest.mark.parametrize("collate", [None, lambda clips: np.array([clip[:1] for clip in clips])])
def test_ranks_share_each_batch(collate):
    ds = CLIPS.batch_by_size(len, 40, buffer_size=50, collate=collate)
    ranks = [read(ds.distribute(3, rank)) for rank in range(3)]
    assert [[row for own in step for row in own] for step in zip(*ranks, strict=True)] == read(ds)


@pytest.mark.parametrize("after", [lambda ds: ds, lambda ds: ds.shuffle(4)])
def test_a_new_budget_loses_nothing(after):
    seen, blob = [], None
    for budget, steps in (30, 7), (55.5, 2), (25, 30), (60, None):
        ds = after(CLIPS.batch_by_size(len, budget, buffer_size=40))
        it = restored(ds, restored(ds, blob, adapt=True).save_state()) if blob else ds.iterator()
        seen += read(it, steps)
        blob = it.save_state()
    assert ids(seen) == list(range(1, 231))


def test_left_padding_and_rounded_lengths_apply_to_the_first_axis():
    ds = Dataset.from_sequence([{"ids": [1], "grid": [[1, 1]], "n": 1}, {"ids": [2, 3, 4], "grid": [[2], [3]], "n": 2}])
    assert read(ds.padded_batch(2, side="left", multiple_of=4)) == [
        {
            "ids": [[0, 0, 0, 1], [0, 2, 3, 4]],
            "grid": [[[0, 0], [0, 0], [0, 0], [1, 1]], [[0, 0], [0, 0], [2, 0], [3, 0]]],
            "n": [1, 2],
        }
    ]
    assert read(Dataset.from_sequence([[1]]).padded_batch(1, [3], -1, side="left", multiple_of=8)) == [[[-1, -1, 1]]]


def test_a_batch_of_empty_lists_is_an_error_whose_advice_lets_the_run_go_on():
    labels = Dataset.from_sequence([[1], [], [], [], [2], []])
    it = labels.padded_batch(2).iterator()
    assert next(it).dtype == np.int64
    with pytest.raises(ValueError, match=r"np\.asarray\(labels, np\.int64\)"):
        next(it)
    typed = labels.map(lambda labels: np.asarray(labels, np.int64)).padded_batch(2)
    assert [batch.dtype for batch in restored(typed, it.save_state(), adapt=True)] == [np.int64] * 2
    assert {batch.dtype for batch in labels.padded_batch(2, padding_values=np.int64(0))} == {np.dtype(np.int64)}


@pytest.mark.parametrize(
    ("overflow", "rows"),
    [("split", [[1, 1, 0], [2, 3, 4], [5, 6, 7]]), ("truncate", [[1, 1, 7], [2, 3, 4]]), ("drop", [[1, 1, 7]])],
)
def test_a_document_longer_than_a_row_is_split_cut_or_dropped(overflow, rows):
    documents = Dataset.from_sequence([[1, 1], [2, 3, 4, 5, 6], [7]])
    found = read(documents.pack(3, mode="fit", overflow=overflow))
    assert found == rows if overflow != "split" else sorted(np.ravel(found)) == sorted(np.ravel(rows))
    run_core_tests(lambda: CLIPS.take(40).pack(9, mode="fit", overflow=overflow))
    with pytest.raises(ValueError, match="mode='fit'"):
        documents.pack(3, overflow="drop")


TOKENS = Dataset.range(1, 120).shuffle(5).map(lambda i: 100 * i + np.arange(i * 37 % 23))
AFTER = [lambda ds: ds, lambda ds: ds.batch(3), lambda ds: ds.batch(2).shuffle(3), lambda ds: ds.repeat(1).shuffle(4)]


@pytest.mark.thorough
@settings(derandomize=True, max_examples=120, deadline=None)
@given(
    st.sampled_from(["concat", "fit"]),
    st.sampled_from(AFTER),
    st.lists(st.tuples(st.integers(1, 30), st.integers(0, 40)), min_size=2, max_size=5),
)
def test_a_new_length_for_pack_loses_no_token(mode, after, phases):
    seen, blob = [], None
    for number, (length, steps) in enumerate(phases, 1):
        ds = after(TOKENS.pack(length, mode=mode))
        it = restored(ds, restored(ds, blob, adapt=True).save_state()) if blob else ds.iterator()
        elements = read(it, steps if number < len(phases) else None)
        assert after in AFTER[2:] or all(np.shape(x)[-1] == length for x in elements)
        seen += [token for element in elements for token in np.ravel(element) if token]
        blob = it.save_state()
    assert sorted(seen) == sorted(np.concatenate(list(TOKENS.iterator())))


def test_a_new_length_is_refused_where_old_and_new_rows_would_be_stacked_and_the_advice_works():
    def pipeline(length, collate=None):
        return TOKENS.pack(length).shuffle(5).batch(2, collate=collate)

    blob = state_at(pipeline(8), 4)
    with pytest.raises(MismatchError, match="collate that pads"):
        restored(pipeline(16), blob, adapt=True)
    blob = restored(pipeline(8, list), blob, adapt=True).save_state()
    assert {len(row) for batch in restored(pipeline(16, list), blob, adapt=True) for row in batch} == {8, 16}
