"""`split`, `by_epoch` and `assert_cardinality`."""

import warnings

import pytest

import ckptds
from ckptds import Dataset
from ckptds.testing import run_core_tests
from tests.helpers import read, restored, state_at

R = Dataset.range(100)
STREAM = R.filter(lambda _: True)


@pytest.mark.parametrize("ds", [R, STREAM])
def test_the_parts_of_a_split_are_disjoint_whole_and_the_same_in_every_epoch(ds):
    parts = ds.split([0.7, 0.2, 0.1, 0], seed=3)
    assert sorted(x for part in parts for x in part) == list(range(100))
    for part in parts:
        assert read(part) == read(part.iterator(epoch=3))
    assert read(ds.split([0.7, 0.3], seed=4)[0]) != read(parts[0])
    run_core_tests(lambda: ds.split([0.3, 0.7])[0].shuffle(4).batch(3).repeat(2))


def test_sizes_are_exact_with_random_access_and_near_in_a_stream():
    assert {name: len(part) for name, part in R.split({"train": 0.9, "test": 0.1}).items()} == {"train": 90, "test": 10}
    assert 900 < len(read(Dataset.range(10_000).filter(bool).split([0.9, 0.1])[1])) < 1100


@pytest.mark.parametrize("ds", [R.repeat(3), R.repeat().take(500), STREAM.concatenate(R.repeat(2))])
def test_a_split_of_repeated_data_says_that_its_parts_overlap(ds):
    with pytest.warns(UserWarning, match="copies of one element") as caught:
        ds.split([0.8, 0.2])
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("ds", [R.shuffle(), STREAM.shuffle(10)])
def test_a_split_after_a_shuffle_stays_disjoint_and_says_that_the_order_is_fixed(ds):
    with pytest.warns(UserWarning, match="Split first"):
        train, test = ds.split([0.8, 0.2])
    assert set(read(train.repeat(4))).isdisjoint(read(test))


def test_a_split_of_inner_datasets_that_shuffle_stays_disjoint():
    train, test = Dataset.range(2).flat_map(lambda i: R.shard(2, i).shuffle()).split([0.8, 0.2])
    assert set(read(train.repeat(4))).isdisjoint(read(test))


@pytest.mark.parametrize("fractions", [[0.5, 0.4], [80, 20], [1.5, -0.5], [], "ab", [float("nan"), 1]])
def test_fractions_must_add_up_to_one(fractions):
    with pytest.raises((TypeError, ValueError), match="fractions"):
        R.split(fractions)


def test_take_and_skip_of_a_changing_order_warn_from_the_second_epoch():
    test, train = R.shuffle(seed=5).take(20), R.shuffle(seed=5).skip(20)
    with warnings.catch_warnings(action="error"):
        read(test), read(train), read(R.shuffle(seed=5).take(30).repeat(2))
    for ds in train, test, train.shuffle():
        with pytest.warns(UserWarning, match="use split"):
            read(ds.iterator(epoch=1))


def curriculum(epoch):
    return Dataset.range(3 + epoch).shuffle()


def test_epoch_k_is_that_of_the_dataset_made_for_k():
    ds = Dataset.by_epoch(curriculum)
    epochs = [read(curriculum(k).iterator(epoch=k)) for k in range(4)]
    assert [read(ds.iterator(epoch=k)) for k in range(4)] == epochs
    assert read(ds.repeat(4)) == [x for epoch in epochs for x in epoch]
    assert len(read(ds.repeat(2).iterator(epoch=1))) == 5 + 6
    run_core_tests(lambda: ds.repeat(4).shuffle(3).batch(2))


def test_a_stated_length_is_reported_and_may_be_corrected_at_a_restore():
    assert len(STREAM.assert_cardinality(100).batch(8)) == 13
    run_core_tests(lambda: STREAM.take(9).assert_cardinality(9).repeat(2).batch(4))
    for wrong in 99, 101, ckptds.INFINITE:
        ds = STREAM.assert_cardinality(wrong)
        for use in read, lambda ds: read(ds.batch(7)), lambda ds: iter(ds).advance(200):
            with pytest.raises(ValueError, match="Correct the number"):
                use(ds)
        assert read(restored(STREAM.assert_cardinality(100), state_at(ds, 90))) == list(range(90, 100))
