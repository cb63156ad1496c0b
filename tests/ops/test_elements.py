import logging
import random
from collections import namedtuple

import numpy as np
import pytest

from ckptds import Dataset, NotSerializableError
from tests.helpers import Counting, read, restored, state_at


def draw(_, rng):
    return int(rng.integers(2**62))


def test_only_a_plain_tuple_is_spread():
    pair = namedtuple("Pair", "x y")(1, 2)
    assert read(Dataset.from_sequence([(1, 2), pair]).map(lambda *arguments: len(arguments))) == [2, 1]
    assert read(Dataset.from_sequence([(1, 2)]).random_map(lambda element, _: element, seed=0)) == [(1, 2)]


def test_draws_differ_by_element_and_epoch_and_not_by_workers_or_global_state():
    serial = read(Dataset.range(20).random_map(draw, seed=1).repeat(2))
    random.seed(5)
    np.random.seed(5)
    assert read(Dataset.range(20).prefetch(2).map(str).random_map(draw, 4, seed=1).repeat(2)) == serial
    assert len(set(serial)) == 40


def test_draws_differ_by_seed_stage_shard_inner_dataset_and_part():
    base = Dataset.range(4).random_map(draw, seed=1)
    variants = [
        base,
        Dataset.range(4).random_map(draw, seed=2),
        base.random_map(draw, seed=1),
        *(Dataset.range(8).shard(2, i).random_map(draw, seed=1) for i in range(2)),
        Dataset.range(2).flat_map(lambda _: base),
        *(Dataset.range(2).shard(2, i).flat_map(lambda _: base) for i in range(2)),
    ]
    values = [value for ds in variants for value in ds]
    assert len(set(values)) == len(values)
    assert len(set(read(Dataset.partitioned(lambda _: base.batch(2), 3).unbatch()))) == 12


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("error", [ValueError, IndexError, StopIteration, OSError])
def test_ignore_errors_drops_only_the_failing_elements_across_a_restore(error, workers):
    def check(x, bad):
        if x == bad:
            raise error
        return x

    ds = Dataset.range(10).map(lambda x: check(x, 5), workers).prefetch(2).filter(lambda x: check(x, 7) != 1)
    ds = ds.random_map(lambda x, _: check(x, 9), workers, seed=0).ignore_errors()
    for position in range(7):
        assert read(restored(ds, state_at(ds, position))) == [0, 2, 3, 4, 6, 8][position:]


def test_ignore_errors_counts_and_logs(caplog):
    with caplog.at_level(logging.WARNING, "ckptds"):
        assert read(Dataset.from_sequence("1x2y").map(int).ignore_errors()) == [1, 2]
    assert ["2 so far" in line and "map(int) on the element 'y'" in line for line in caplog.messages] == [False, True]


def test_ignore_errors_has_limits():
    def exhaust(_):
        raise MemoryError

    failing = Dataset.from_sequence("1xxx2").map(int)
    assert read(failing.ignore_errors(max_consecutive=3)) == [1, 2]
    with pytest.raises(RuntimeError, match=r"3 elements in a row.*max_consecutive"):
        read(failing.ignore_errors(max_consecutive=2))
    with pytest.raises(ValueError, match="'x'"):
        read(failing.take(5).map(abs).ignore_errors())
    with pytest.raises(MemoryError):
        read(Dataset.range(1).map(exhaust).ignore_errors())


def test_a_scan_may_change_its_state_in_place_and_keeps_its_types():
    def step(state, x):
        state["seen"].append(x)
        return state, (state["marker"], list(state["seen"]))

    ds = Dataset.range(4).scan({"seen": [], "marker": (-1, -1)}, step).prefetch(3).repeat(2)
    expected = [((-1, -1), list(range(n + 1))) for n in range(4)] * 2
    for position in range(9):
        assert read(restored(ds, state_at(ds, position))) == expected[position:]


def test_a_state_that_the_codec_cannot_hold_fails_the_save_and_not_the_run():
    it = iter(Dataset.range(3).scan({"it": object()}, lambda state, x: (state, x)))
    next(it)
    with pytest.raises(NotSerializableError, match=r"scan.*\['it'\]"):
        it.save_state()
    assert list(it) == [1, 2]


def test_unique_compares_by_value():
    values = [1, np.int8(1), "1", "a" * 40, np.str_("a" * 40), {"a": 1, "b": 2}, {"b": 2, "a": 1}, np.eye(2), np.eye(2)]
    ds = Dataset.from_sequence([*values, None, None]).unique()
    expected = [1, "1", "a" * 40, {"a": 1, "b": 2}, [[1, 0], [0, 1]], None]
    for position in range(7):
        assert read(restored(ds, state_at(ds, position))) == expected[position:]


def test_groups_take_any_keys_and_sizes_by_key():
    ds = Dataset.from_sequence(["b1", "a1", "b2", "c1", "b3", "a2"])
    ds = ds.group_by_window(lambda x: x[0], lambda _, w: w.batch(9), window_size_func={"a": 3, "b": 2, "c": 2}.get)
    for position in range(5):
        assert read(restored(ds, state_at(ds, position))) == [["b1", "b2"], ["a1", "a2"], ["b3"], ["c1"]][position:]


def test_a_cache_computes_epoch_0_once_and_has_one_state_warm_or_cold():
    function = Counting(abs)
    ds = Dataset.range(9).shuffle().map(function).cache()
    cold = state_at(ds, 4)
    assert read(ds.iterator(epoch=2)) * 2 == read(ds.repeat(2)) == read(Dataset.range(9).shuffle()) * 2
    assert (function.calls, state_at(ds, 4)) == (9, cold)
    assert read(restored(Dataset.range(9).shuffle().map(Counting(abs)).cache(), cold)) == read(ds)[4:]


def test_cursors_share_a_cache_that_is_still_filling():
    cached = Dataset.range(50).filter(bool).cache()
    assert read(Dataset.zip(cached.prefetch(3), cached.skip(2))) == [(x, x + 2) for x in range(1, 48)]


def test_repeating_an_empty_stream_ends_but_an_epoch_that_is_empty_by_chance_does_not():
    assert read(Dataset.range(3).filter(lambda _: False).repeat()) == []
    assert read(Dataset.range(3).shuffle().filter(lambda _: False).repeat().repeat(10**12)) == []
    assert read(Dataset.range(4).shuffle().take(1).filter(lambda x: x == 2).repeat(), 20) == [2] * 20


@pytest.mark.parametrize(
    "stage",
    [
        lambda ds: ds.map(int),
        lambda ds: ds.map(int, 1, executor="process"),
        lambda ds: ds.filter(int),
        lambda ds: ds.random_map(lambda x, _: int(x), seed=0),
    ],
)
def test_an_error_names_the_element_that_the_function_failed_on(stage):
    with pytest.raises(ValueError, match="on the element 'bad'"):
        read(stage(Dataset.from_sequence(["1", "bad"])).map(str).batch(2))


def test_draws_before_a_cache_are_the_same_in_every_part_and_those_after_it_differ():
    def of_two_parts(part):
        return read(Dataset.partitioned(lambda _: part().batch(3), 2).unbatch())

    before = of_two_parts(lambda: Dataset.range(3).random_map(draw, seed=1).cache())
    after = of_two_parts(lambda: Dataset.range(3).cache().random_map(draw, seed=1))
    assert before[:3] == before[3:] and len(set(before)) == 3 and len(set(after)) == 6


def test_a_batch_after_a_scan_makes_copies_of_its_value_rare():
    copies = []

    class Growing:
        def __deepcopy__(self, memo):
            copies.append(self)
            return self

    def copies_in(ds):
        copies.clear()
        read(ds)
        return len(copies)

    scanned = Dataset.range(1000).scan(Growing(), lambda value, x: (value, x))
    assert copies_in(scanned) >= 1000 and copies_in(scanned.batch(100)) < 20
