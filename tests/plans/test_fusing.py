"""Batches that workers assemble are those of a serial run, and so are the states."""

import os
import random

import numpy as np
import pytest

from ckptds import Dataset, WorkerError
from ckptds.ops import batching

PROCESS = {"num_parallel_calls": 1, "executor": "process"}


def row(x):
    return {"x": np.full(3, x), "name": str(x)}


def pipelines(**run):
    numbers, stream = Dataset.range(47).shuffle(seed=1), Dataset.range(60).filter(lambda x: x % 5).shuffle(7)
    drawn = stream.random_map(lambda x, rng: x + rng.random(), seed=1).map(lambda x: x + random.random(), seed=2, **run)
    return {
        "plain": numbers.map(row, **run).batch(4),
        "dropping": stream.map(row, **run).batch(5, drop_remainder=True).repeat(2).prefetch(2),
        "seeded": drawn.batch(5).shuffle(3),
        "padded": numbers.map(lambda x: np.arange(x % 5 + 1), **run).padded_batch(4),
        "lists": numbers.map(lambda xs: [-x for x in xs], batch_size=3, **run).batch(4),
        "rank": drawn.batch(5).distribute(2, 1),
        "rank without rows at the end": numbers.map(row, **run).batch(5).distribute(4, 3),
    }


def walk(it):
    return [(repr(batch), it.save_state()) for batch in it] + [(None, it.save_state())]


@pytest.fixture
def assembled_here(monkeypatch):
    calls, stack, pad = [], batching.stack, batching.padded
    monkeypatch.setattr(batching, "stack", lambda *arguments: calls.append(1) or stack(*arguments))
    monkeypatch.setattr(batching, "padded", lambda *arguments: calls.append(1) or pad(*arguments))
    return calls


@pytest.mark.parametrize("name", pipelines())
def test_workers_assemble_the_serial_runs_batches_with_its_states(name, assembled_here):
    serial = walk(iter(pipelines()[name]))
    assert assembled_here
    assembled_here.clear()
    with iter(pipelines(**PROCESS)[name]) as it:
        assert walk(it) == serial
        for position, (_, state) in enumerate(serial[:-4]):
            it.restore_state(state)
            assert repr(next(it)) == serial[position + 1][0]
            assert it.advance(2) == 2
            assert it.save_state() == serial[position + 3][1]
    assert not assembled_here


def test_a_new_batch_size_is_adapted_to_as_in_a_serial_run():
    def resumed(**run):
        def make(size):
            return Dataset.range(100).map(lambda x: -x, **run).batch(size).shuffle(3)

        with iter(make(4)) as old, iter(make(7)) as new:
            old.advance(5)
            new.restore_state(old.save_state(), adapt=True)
            return [batch.tolist() for batch in new]

    assert resumed(**PROCESS) == resumed()


def test_an_error_comes_in_place_of_its_batch_and_names_its_element():
    with iter(Dataset.range(20).map(lambda x: 60 // (int(x) - 9), **PROCESS).batch(4)) as it:
        assert len([next(it), next(it)]) == 2
        with pytest.raises(ZeroDivisionError, match=r"on the element .*9"):
            next(it)
        assert it.advance(1) == 1
        assert next(it).tolist() == [20, 15, 12, 10]


def test_an_element_that_kills_workers_is_named_and_not_its_batch():
    with iter(Dataset.from_sequence(range(20)).map(lambda x: os._exit(3) if x == 6 else x, **PROCESS).batch(4)) as it:
        assert next(it).tolist() == [0, 1, 2, 3]
        with pytest.raises(WorkerError, match="on the element 6;"):
            next(it)


def test_collate_stays_in_the_parent_and_few_batches_stay_spread_over_workers(assembled_here):
    mapped = Dataset.range(8).map(abs, **PROCESS)
    assert set(mapped.batch(2, collate=lambda _: os.getpid())) == {os.getpid()}
    assert len(list(mapped.batch(8))) == len(assembled_here) == 1
