from collections import Counter

import pytest

from ckptds import Dataset
from tests.helpers import Counting, read, restored, state_at


def test_interleave_resumes_everywhere_over_uneven_datasets():
    ds = Dataset.from_sequence([0, 3, 10, 10]).interleave(lambda n: Dataset.range(100 * n, 101 * n), 3, 2)
    whole = read(ds)
    assert sorted(whole) == sorted([300, 301, 302, *range(1000, 1010), *range(1000, 1010)])
    for position in range(24):
        assert read(restored(ds, state_at(ds, position))) == whole[position:]


def test_one_endless_inner_dataset_does_not_make_a_restore_long():
    predicate = Counting(lambda _: True)
    ds = Dataset.counter().filter(predicate).interleave(lambda x: Dataset.range(1) if x else Dataset.counter(), 2)
    it = ds.iterator()
    read(it, 30_000)
    predicate.calls = 0
    again = restored(ds, it.save_state())
    assert predicate.calls <= 4
    assert read(again, 9) == read(it, 9)


def test_an_inner_result_that_is_no_dataset_is_named():
    with pytest.raises(TypeError, match="flat_map: the result of map_func must be a Dataset"):
        read(Dataset.range(1).flat_map(lambda x: [x]))


def test_a_long_chain_of_concatenations_runs_and_resumes():
    ds = Dataset.range(1)
    for x in range(1, 1200):
        ds = ds.concatenate(Dataset.range(x, x + 1))
    assert read(restored(ds, state_at(ds, 1190))) == list(range(1190, 1200))


def constant(value):
    return Dataset.from_tensors(value).repeat()


def test_a_mixture_follows_weights_that_need_not_sum_to_one():
    sources = {name: constant(name) for name in "abc"}
    counts = Counter(read(Dataset.sample_from_datasets(sources, {"c": 0, "b": 2, "a": 6}), 20_000))
    assert set(counts) == {"a", "b"}
    assert abs(counts["a"] - 15_000) < 250  # Four standard deviations.


def test_a_tiny_weight_is_honoured():
    ds = Dataset.sample_from_datasets([Dataset.counter(0, 0), Dataset.counter(1, 0)], [1, 1e-6])
    assert 1 <= sum(map(sum, ds.batch(100_000).take(30))) <= 11


def test_a_mixture_uses_up_every_source_or_stops_at_the_first_to_end():
    sources = [Dataset.range(3), Dataset.range(10, 60), Dataset.range(100, 105)]
    ds = Dataset.sample_from_datasets(sources, [1, 1e-6, 0])
    assert (len(ds), sorted(ds)) == (53, [0, 1, 2, *range(10, 60)])
    short = read(Dataset.sample_from_datasets(sources[:2], stop_on_empty_dataset=True))
    assert [x for x in short if x < 10] == [0, 1, 2]
    assert len(short) < 30


def test_a_mixture_changes_with_seed_and_epoch_and_not_with_the_order_of_its_dict():
    def order(names, seed=0, epoch=0):
        ds = Dataset.sample_from_datasets({name: constant(name) for name in names}, seed=seed)
        return "".join(read(ds.iterator(epoch=epoch), 40))

    assert order("ab") == order("ba", None)
    assert len({order("ab"), order("ab", seed=1), order("ab", epoch=1)}) == 3


@pytest.mark.parametrize("choice", [2, -1, 0.5])
def test_a_bad_choice_is_named(choice):
    with pytest.raises(ValueError, match="from 0 to 1"):
        read(Dataset.choose_from_datasets([constant(0), constant(1)], Dataset.from_sequence([choice])))


def test_datasets_may_be_elements():
    ds = Dataset.from_tensor_slices([Dataset.range(2), Dataset.range(5, 8)]).interleave(lambda inner: inner)
    assert read(restored(ds, state_at(ds, 1))) == [5, 1, 6, 7]
