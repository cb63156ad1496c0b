import random
import weakref
from collections import Counter
from itertools import permutations

import numpy as np
import pytest

from ckptds import Dataset
from tests.helpers import Counting, read, restored, run_python, state_at


@pytest.mark.parametrize("length", [0, 1, 2, 16_384, 16_385, 65_537, 262_145])
def test_a_full_shuffle_is_a_permutation(length):
    batches = list(Dataset.range(length).shuffle().batch(50_000))
    assert np.array_equal(np.sort(np.concatenate([*batches, []])), np.arange(length))


@pytest.mark.parametrize("size", [None, 4, 9])
def test_a_shuffle_is_uniform_when_the_input_fits(size):
    counts = Counter(map(tuple, read(Dataset.range(4).shuffle(size).repeat(2400).batch(4))))
    assert set(counts) == set(permutations(range(4)))
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 50  # Chi-squared, 23 degrees: p = 0.001.


def test_a_buffer_mixes_as_well_as_independent_draws():
    size, length, rng = 200, 40_000, random.Random(0)
    buffer, independent = list(range(size)), []
    for item in range(size, length):
        slot = rng.randrange(size)
        independent.append(buffer[slot])
        buffer[slot] = item

    def close_neighbours(order):
        return np.mean(np.abs(np.diff(np.argsort(order + sorted(set(range(length)) - set(order))))) < size // 10)

    assert close_neighbours(read(Dataset.range(length).shuffle(size))) < 1.1 * close_neighbours(independent)


def test_a_buffer_holds_at_most_its_size():
    alive = weakref.WeakValueDictionary()
    ds = Dataset.range(200).map(lambda x: alive.setdefault(x, np.zeros(1))).shuffle(10)
    assert max(len(alive) for _ in map(len, ds)) == 10


@pytest.mark.parametrize("length", [3, 6, 7, 18, 19, 50])
def test_a_buffer_resumes_while_it_fills_runs_and_drains(length):
    ds = Dataset.from_sequence([None, *range(1, length)]).shuffle(6, seed=2)
    whole = read(ds)
    assert Counter(whole) == Counter([None, *range(1, length)])
    for position in range(length + 1):
        assert read(restored(ds, state_at(ds, position))) == whole[position:]
        it = ds.iterator()
        assert (it.advance(position), it.save_state()) == (position, state_at(ds, position))


@pytest.mark.parametrize("position", [100_000, 100_199, 100_201])
def test_a_restore_reads_under_four_buffers_and_maps_under_one(position):
    predicate, function = Counting(lambda _: True), Counting(abs)
    ds = Dataset.counter().filter(predicate).map(function).shuffle(100)
    blob = state_at(ds, position)
    predicate.calls = function.calls = 0
    restored(ds, blob, verify=False)
    assert (predicate.calls < 400, function.calls) == (True, 99)


@pytest.mark.parametrize("size", [None, 8])
def test_the_order_depends_on_the_seed_and_the_epoch_alone(size):
    def order(seed, epoch=0, **options):
        return read(Dataset.range(30).shuffle(size, seed, **options).iterator(epoch=epoch))

    assert order(None) == order(0) == order(0, 5, reshuffle_each_iteration=False)
    assert len({tuple(order(seed, epoch)) for seed in range(4) for epoch in range(4)}) == 16
    shuffled = Dataset.range(30).shuffle(size, 3)
    assert read(Dataset.zip(Dataset.range(30).map(str).shuffle(size, 3), shuffled)) == [(str(x), x) for x in order(3)]
    assert read(Dataset.range(1).flat_map(lambda _: shuffled.shard(2, 1))) == order(3)[1::2]


def test_nested_repeats_never_reuse_an_epoch_and_each_pass_has_an_iterator():
    inner = Dataset.range(20).shuffle().repeat(3)
    whole = read(inner.repeat(3))
    assert len({tuple(whole[start : start + 20]) for start in range(0, 180, 20)}) == 9
    assert [x for epoch in range(3) for x in inner.iterator(epoch=epoch)] == whole


def test_the_order_is_the_same_under_any_hash_seed():
    code = """
        from ckptds import Dataset
        sources = {name: Dataset.range(ord(name), 130).shuffle() for name in {"a", "m", "z"}}
        it = iter(Dataset.sample_from_datasets(sources).shuffle(5))
        print([next(it) for _ in range(30)])
    """
    assert len({run_python(code, hash_seed=seed) for seed in (1, 2, 3)}) == 1


@pytest.mark.parametrize(("size", "classes"), [(1000, 5.9), (1500, 8.1)])
def test_a_buffer_mixes_sorted_classes_as_much_as_the_manual_says(size, classes):
    labels = Dataset.from_tensor_slices(np.repeat(np.arange(64), 500))
    assert np.mean([len(set(batch)) for batch in labels.shuffle(size).batch(64)]) == pytest.approx(classes, abs=0.05)
