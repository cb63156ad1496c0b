import threading

import numpy as np
import pytest

import ckptds
from ckptds import Dataset, MismatchError
from tests.helpers import Counting, read, restored, state_at
from tests.sampling import sampled


def noisy(x, rng):
    return {"x": x, "noise": rng.random(2, np.float32)}


def joined(streams):
    return [
        {key: [row for batch in step for row in batch[key]] for key in step[0]} for step in zip(*streams, strict=True)
    ]


ROWS = Dataset.range(23).shuffle()
BATCHED = {
    "maps": ROWS.map(int).random_map(noisy, seed=1).batch(6),
    "workers": ROWS.prefetch(2).map(int, 2).prefetch(3).random_map(noisy, 2, seed=1).batch(6).prefetch(2),
    "stream": ROWS.filter(lambda x: x % 9).shuffle(4).random_map(noisy, seed=1).batch(6).repeat(2).take(7),
    "arrays": Dataset.zip({"x": ROWS}).repeat(2).batch(5),
    "sequence": Dataset.from_sequence([{"x": x} for x in range(13)]).batch(4, drop_remainder=True),
    "padded": ROWS.map(lambda x: {"x": np.arange(x % 5)}).padded_batch(6),
    "buckets": ROWS.map(lambda x: {"x": np.arange(x % 5)}).bucket_by_sequence_length(
        lambda e: len(e["x"]), [3], [4, 3]
    ),
    "map after": ROWS.batch(6).map(lambda batch: {"x": batch - batch.min()}),
}


@pytest.mark.parametrize("world_size", sampled([2, 1, 3, 8], 4))
@pytest.mark.parametrize("ds", BATCHED.values(), ids=BATCHED)
def test_ranks_are_a_view_of_one_stream_with_one_state(ds, world_size):
    whole, views = read(ds), [ds.distribute(world_size, rank) for rank in range(world_size)]
    assert joined(map(read, views)) == whole
    for position in range(len(whole) + 1):
        blob = state_at(ds, position)
        assert {state_at(view, position) for view in views} == {blob}
        assert joined(read(restored(view, blob)) for view in views) == whole[position:]
        skipped = [view.iterator() for view in views]
        assert {it.advance(position) for it in skipped} == {position}
        assert joined(map(read, skipped)) == whole[position:]


def test_a_short_batch_is_split_evenly_with_empty_arrays_if_need_be():
    ds = Dataset.range(5).map(lambda x: np.full(3, x, np.uint8)).batch(4)
    assert [[batch.shape for batch in ds.distribute(2, rank)] for rank in range(2)] == [
        [(2, 3), (1, 3)],
        [(2, 3), (0, 3)],
    ]
    assert list(ds.distribute(2, 1))[-1].dtype == np.uint8


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("source", [Dataset.range(14), Dataset.range(14).filter(lambda _: True)])
def test_maps_before_batch_run_on_the_ranks_own_rows_only(source, workers):
    seen = []
    read(source.map(lambda x: seen.append(x) or x, workers).batch(6).distribute(2, 1))
    assert sorted(seen) == [0, 1, 2, 3, 4, 5, 9, 10, 11, 13]  # Every rank makes the first rows, for the witness.


def test_only_map_take_and_prefetch_may_follow():
    view = Dataset.range(8).batch(4).distribute(2, 1)
    assert read(view.map(np.negative).take(1).prefetch(1)) == [[-2, -3]]
    for follow in Dataset.unbatch, Dataset.repeat, Dataset.zip, lambda ds: ds.map(abs).filter(any), Dataset.cache:
        with pytest.raises(ValueError, match="cannot follow distribute"):
            follow(view)
    with pytest.raises(ValueError, match="cannot follow distribute"):
        view.distribute(2, 0)
    with pytest.raises(ValueError, match="call batch"):
        Dataset.range(8).distribute(2, 0)
    with pytest.raises(ValueError, match="less than world_size"):
        Dataset.range(8).batch(2).distribute(2, 2)


def make_part(i):
    return (
        Dataset.range(100 * i, 100 * i + 20)
        .repeat()
        .filter(lambda x: x % (i + 2))
        .shuffle(3)
        .random_map(noisy, seed=0)
        .batch(2)
    )


def test_a_step_joins_one_batch_of_each_part_and_uneven_parts_lose_nothing():
    ds = Dataset.partitioned(lambda i: Dataset.range(10 * i, 12 * i + 1).batch(2), 3)
    assert (len(ds), read(ds)) == (3, [[0, 10, 11, 20, 21], [12, 22, 23], [24]])


@pytest.mark.parametrize("workers", [None, 2])
def test_merged_states_restore_on_any_world_size(workers):
    ds = Dataset.partitioned(make_part, 6, workers)
    whole, seen, blob = read(ds, 20), [], state_at(ds, 0)
    for world_size in (2, 6, 3, 1):
        ranks = [restored(ds.distribute(world_size, rank), blob) for rank in range(world_size)]
        seen += joined(read(it, 5) for it in ranks)
        blob = ckptds.merge_states([it.save_state() for it in reversed(ranks)])
        assert blob == state_at(ds, len(seen)) == ckptds.merge_states([blob, blob])
    assert seen == whole


def test_gaps_unequal_steps_and_other_pipelines_are_refused():
    ds = Dataset.partitioned(make_part, 4)
    first, second = (ds.distribute(2, rank).take(9) for rank in range(2))
    with pytest.raises(MismatchError, match="2 of 4 parts are missing, part 2"):
        ckptds.merge_states([state_at(first, 3)] * 2)
    with pytest.raises(MismatchError, match=r"step 3.*step 4"):
        ckptds.merge_states([state_at(first, 3), state_at(second, 4)])
    with pytest.raises(MismatchError, match="count=8"):
        ckptds.merge_states([state_at(first, 3), state_at(ds.distribute(2, 1).take(8), 3)])
    with pytest.raises(MismatchError, match=r"lacks part 2.*merge_states"):
        restored(second, state_at(first, 3))
    assert read(restored(first, state_at(first, 3))) == read(first)[3:]


@pytest.mark.parametrize(
    ("part", "world_size", "words"),
    [
        (make_part, 3, "must divide"),
        (lambda i: Dataset.range(4 + (i == 3)).batch(1), 2, "part 3 has length 5 and part 0 has 4"),
        (lambda i: Dataset.range(4).filter(bool).batch(1), 2, "UNKNOWN"),
        (lambda i: Dataset.counter().take_while(bool).batch(1), 2, "UNKNOWN"),
    ],
)
def test_parts_that_could_put_ranks_out_of_step_are_refused(part, world_size, words):
    with pytest.raises(ValueError, match=words):
        Dataset.partitioned(part, 4).distribute(world_size, 0)


def test_an_endless_part_that_turns_out_empty_is_an_error():
    ds = Dataset.partitioned(lambda i: Dataset.range(i).filter(bool).repeat().batch(1), 4)
    with pytest.raises(RuntimeError, match="part 0 ended early"):
        next(iter(ds.distribute(4, 0)))


def test_a_ranks_work_does_not_grow_with_the_other_ranks_parts():
    def calls(num_parts):
        function = Counting(abs)
        make = Counting(lambda i: Dataset.counter(i).map(function).batch(2))
        blob = state_at(Dataset.partitioned(make, num_parts), 1)
        make.calls = function.calls = 0
        next(restored(Dataset.partitioned(make, num_parts).distribute(num_parts // 2, 1), blob))
        return make.calls, function.calls

    assert calls(64) == calls(1024) == (18, 8)  # A batch of each of its two parts, and one for the witness.


@pytest.mark.parametrize("between", [lambda ds: ds, lambda ds: ds.map(abs), lambda ds: ds.map(abs, 2).prefetch(3)])
def test_advance_on_a_rank_does_not_reopen_the_input(between):
    generator = Counting(lambda: range(100))
    it = between(Dataset.from_generator(generator)).batch(4).distribute(2, 1).iterator()
    seen = [(read(it, 1), it.advance(1))[0] for _ in range(12)]
    assert (seen, generator.calls) == ([[[start + 2, start + 3]] for start in range(0, 96, 8)], 1)


def test_advance_on_a_rank_steps_over_a_failure_that_read_ahead_has_met():
    failed = threading.Event()

    def check(x):
        if x == 7:
            failed.set()
            raise ValueError
        return x

    it = Dataset.range(14).map(check).prefetch(20).batch(4).distribute(2, 1).iterator()
    assert read(it, 1) == [[2, 3]]
    assert failed.wait(60)
    assert (it.advance(1), read(it)) == (1, [[10, 11], [13]])


@pytest.mark.parametrize(
    "source", [Dataset.range(9), Dataset.range(9).filter(lambda _: True), Dataset.range(9).map(abs, 2)]
)
def test_collate_gets_the_plain_list_of_the_ranks_own_elements(source):
    assert read(source.batch(4, collate=repr)) == ["[0, 1, 2, 3]", "[4, 5, 6, 7]", "[8]"]
    assert read(source.batch(4, collate=repr).distribute(2, 0)) == ["[0, 1]", "[4, 5]", "[8]"]
    assert read(source.batch(4, collate=np.array).distribute(2, 1)) == [[2, 3], [6, 7], []]
    with pytest.raises(ValueError, match="drop_remainder=True"):
        read(source.batch(4, collate=repr).distribute(2, 1))
    assert read(source.batch(4, True, collate=repr).distribute(2, 1)) == ["[2, 3]", "[6, 7]"]


def test_asking_for_the_cardinality_before_distribute_changes_nothing():
    def length(ask):
        ds = Dataset.partitioned(lambda i: Dataset.range(3).repeat().filter(bool).batch(2), 2).take(7)
        assert not ask or ds.cardinality() == ckptds.UNKNOWN
        return ds.distribute(2, 0).cardinality()

    assert length(True) == length(False) == 7


def test_a_rank_takes_its_dtype_from_its_own_rows():
    ds = Dataset.from_sequence([1, 2, 3.5, 4]).batch(4)
    shares = [next(iter(ds.distribute(2, rank))) for rank in range(2)]
    assert [(share.dtype.kind, share.tolist()) for share in shares] == [("i", [1, 2]), ("f", [3.5, 4.0])]
