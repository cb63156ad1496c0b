"""How a pipeline runs changes neither its elements nor its states."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ckptds import AUTOTUNE, Dataset, MismatchError
from tests.helpers import without_witness
from tests.parallel.helpers import eventually, settled, workers
from tests.sampling import sampled


def draw(x, rng):
    return int(x) * 1000 + int(rng.integers(1000))


def inner(n, *run):
    return Dataset.range(n % 7).random_map(draw, *run, seed=3).shuffle(3, seed=n)


def pipelines(count=None, executor="thread", depth=0):
    run = {"num_parallel_calls": count, "executor": executor}
    numbers = Dataset.range(40)
    return {
        "stream": numbers.filter(lambda x: x % 5).prefetch(depth).random_map(draw, seed=1, **run).shuffle(6).repeat(2),
        "rows": numbers.random_map(draw, seed=1, **run).prefetch(depth).shuffle().batch(3).prefetch(depth).unbatch(),
        "errors": numbers.map(lambda x: 100 // (int(x) % 9), **run).prefetch(depth).ignore_errors().shard(2, 1),
        "interleave": numbers.shuffle(4).take(16).interleave(lambda n: inner(int(n)).prefetch(2), 3, 2, **run),
        "nested": numbers.take(4).interleave(
            lambda i: Dataset.range(5).interleave(lambda n: inner(int(n + i), 2), 2, 1, 2), 2, 3, **run
        ),
    }


def trace(ds):
    """The elements, and the states before each, after the last, and once the end has been seen."""
    with iter(ds) as it:
        elements, states = [], [it.save_state()]
        for element in it:
            elements.append(element)
            states.append(it.save_state())
        return elements, [*states, it.save_state()]


@pytest.mark.parametrize("name", sampled(pipelines(), 5))
@pytest.mark.parametrize("setting", [(None, "thread", 3), (3, "thread", 0), (2, "process", AUTOTUNE)], ids=str)
def test_any_walk_of_reads_advances_and_restores_follows_the_serial_run(name, setting):
    elements, states = trace(pipelines()[name])
    chance = random.Random(0)
    with iter(pipelines(*setting)[name]) as it:
        assert it.save_state() == states[0]
        assert list(it) == elements
        assert it.save_state() == states[-1]
        for _ in range(25):
            position = chance.randrange(len(elements))
            it.restore_state(states[position])
            while position < len(elements) and chance.random() < 0.85:
                if chance.random() < 0.3:
                    count = min(chance.choice([1, 2, 15]), len(elements) - position)
                    assert it.advance(count) == count
                    position += count
                else:
                    assert next(it) == elements[position]
                    position += 1
                assert without_witness(it.save_state()) == without_witness(states[position])
        assert it.advance(1000) == len(elements) - position
        assert list(it) == []


def test_a_long_stream_keeps_its_order_as_tasks_grow(ahead):
    assert list(ahead(Dataset.range(5000), lambda x: x * 3)) == [x * 3 for x in range(5000)]


def test_queued_elements_may_be_overwritten_after_a_save(ahead):
    with iter(ahead(Dataset.from_tensor_slices(np.arange(240).reshape(60, 4)), lambda row: row)) as it:
        for _ in range(3):
            next(it)
        time.sleep(0.05)
        blob = it.save_state()
        for _ in range(2):
            assert next(it).tolist() == [12, 13, 14, 15]
            for _ in range(20):
                next(it)[:] = -1
            it.restore_state(blob)


@pytest.mark.thorough
@pytest.mark.parametrize(("size", "most"), [(1, 700), (4 << 20, 6)])
def test_read_ahead_is_bounded_and_smaller_for_large_elements(ahead, tally, size, most):
    def make(x):
        tally.add()
        return np.zeros(size, np.uint8)

    read = 3000 if size == 1 else 20
    with iter(ahead(Dataset.counter(), make)) as it:
        for _ in range(read):
            next(it)
        assert read < settled(tally) <= read + most


@pytest.mark.parametrize("run", [{}, {"num_parallel_calls": 2}, {"executor": "process"}], ids=str)
def test_a_fresh_iterator_advances_without_calling_or_starting_anything(run, tally):
    with iter(Dataset.range(10**15).map(lambda x: tally.add() or x, **run).prefetch(2)) as it:
        assert it.advance(10**14) == 10**14
        assert (tally(), workers()) == (0, [])
        assert next(it) == 10**14
        assert it.advance(10**14) == 10**14
        assert next(it) == 2 * 10**14 + 1
        assert tally() < 50


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_fresh_interleave_advances_without_calling_inner_maps(executor, tally):
    def make(i):
        return Dataset.range(i * 5, i * 5 + 5).map(lambda x: tally.add() or x)

    with iter(Dataset.range(20).interleave(make, 1, 2, 2, executor=executor)) as it:
        assert (it.advance(52), tally(), next(it)) == (52, 0, 52)


def test_elements_are_not_held_back_by_a_source_that_blocks():
    go_on = threading.Event()

    def source():
        yield from range(501)
        go_on.wait()

    with iter(Dataset.from_generator(source).map(lambda x: x, 2)) as it:
        assert [next(it) for _ in range(501)] == list(range(501))
        go_on.set()


def test_two_maps_in_a_chain_each_get_their_own_threads():
    first, second = threading.Barrier(3, timeout=20), threading.Barrier(3, timeout=20)
    pause = 0.002  # So that each element is a task.
    ds = Dataset.range(6).map(lambda x: (time.sleep(pause), first.wait(), x)[2], 3)
    assert list(ds.map(lambda x: (time.sleep(pause), second.wait(), x)[2], 3)) == list(range(6))


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_short_inner_datasets_run_at_the_same_time(executor, tally):
    def meet(x):
        tally.add()
        deadline = time.monotonic() + 20
        while tally() < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return x, tally() >= 2

    ds = Dataset.range(4).interleave(lambda i: Dataset.range(i, i + 1).map(meet), 1, 1, 2, executor=executor)
    assert list(ds) == [(i, True) for i in range(4)]


def test_long_inner_datasets_that_are_open_together_end_up_in_different_processes(tally):
    def make(i):
        return Dataset.range(3 if i == 1 else 4000).map(lambda x: (tally.add(), (int(i), os.getpid()))[1])

    with iter(Dataset.range(4).interleave(make, 2, 1, 2, executor="process")) as it:
        next(it)
        settled(tally)
        latest = dict(next(it) for _ in range(3000))
    assert latest[0] != latest[2]


def test_inner_datasets_share_their_workers():
    ds = Dataset.range(12).flat_map(lambda i: Dataset.range(3).map(lambda x: x + i, 2, executor="process"))
    with iter(ds) as it:
        assert list(it) == [i + x for i in range(12) for x in range(3)]
        assert 1 <= len(workers()) <= 2


def test_a_cached_parallel_interleave_inside_another_has_its_own_threads():
    def make(i):
        return Dataset.range(2).interleave(lambda j: Dataset.range(3).map(lambda x: 10 * i + x), 2, 1, 2).cache()

    with iter(Dataset.range(2).interleave(make, 2, 1, 2)) as it:
        rescue = threading.Timer(60, it.close)
        rescue.start()
        assert list(it) == [10 * i + x for x in range(3) for _ in range(2) for i in range(2)]
        rescue.cancel()


def test_a_replay_that_goes_astray_in_a_worker_refuses_the_restore(tmp_path):
    flag = tmp_path / "changed"

    def make(_):
        return Dataset.range(99).filter(lambda x: x % 2 or flag.exists()).shuffle(5)

    ds = Dataset.range(2).interleave(make, 2, 1, 2, executor="process")
    with iter(ds) as it:
        it.advance(20)
        blob = it.save_state()
        flag.touch()
        with pytest.raises(MismatchError, match="not deterministic"):
            it.restore_state(blob)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_rank_computes_only_its_own_rows(executor, tally):
    ds = Dataset.range(640).filter(lambda x: True).map(lambda x: tally.add() or x, 2, executor=executor)
    batches = [batch.tolist() for batch in ds.batch(64).distribute(32, 5)]
    assert batches == [[start + 10, start + 11] for start in range(0, 640, 64)]
    assert tally() == 20 + 8  # And the rows of the witness.


def test_a_users_thread_pool_takes_what_cannot_be_pickled_and_stays_open():
    lock = threading.Lock()
    with ThreadPoolExecutor(2, thread_name_prefix="mine") as pool:
        ds = Dataset.range(50).map(lambda x: (x, lock, threading.current_thread().name[:4]), executor=pool)
        assert list(ds) == [(x, lock, "mine") for x in range(50)]
        assert pool.submit(int, "7").result() == 7


def test_prefetch_fills_its_buffer_and_no_more(tally):
    with iter(Dataset.counter().map(lambda x: tally.add()).prefetch(5)) as it:
        next(it)
        eventually(lambda: tally() >= 6)
        assert settled(tally) == 6
