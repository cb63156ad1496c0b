"""Faults in how operators combine, each cut down to its smallest case."""

import pytest

from ckptds import Dataset, Loader


def test_a_prefetch_between_two_concatenations_leaves_no_trace_in_a_state():
    a, b, c = Dataset.range(2), Dataset.range(2, 4), Dataset.range(4, 6)
    saved = a.concatenate(b).concatenate(c).iterator()
    saved.advance(3)
    with a.concatenate(b).prefetch(2).concatenate(c).iterator() as it:
        it.restore_state(saved.save_state())
        assert list(it) == [3, 4, 5]


def test_a_prefetch_after_two_shards_does_not_change_the_draws_of_random_map():
    def draws(ds):
        return list(ds.random_map(lambda x, rng: rng.random(), seed=0))

    for ds in Dataset.range(20).shard(3, 1).shard(2, 0), Dataset.range(20).shard(2, 0).shard(2, 0):
        assert draws(ds.prefetch(1)) == draws(ds)


def test_a_foreign_loader_restored_after_its_last_element_does_not_begin_another_epoch():
    ds = Dataset.from_stateful(lambda: Loader(Dataset.range(8))).batch(3)
    it = ds.iterator()
    assert it.advance(11) == 3
    it.restore_state(it.save_state())
    assert it.advance(20) == 0


@pytest.mark.parametrize("after", [lambda ds: ds.repeat(2), lambda ds: ds.concatenate(ds)])
@pytest.mark.parametrize("before", [lambda ds: ds.map(abs), lambda ds: ds.filter(lambda x: x >= 0)])
def test_advancing_between_reads_does_not_end_the_input(before, after):
    it = iter(after(before(Dataset.range(6))))
    assert [next(it), next(it), it.advance(1), *it] == [0, 1, 1, 3, 4, 5, *range(6)]
