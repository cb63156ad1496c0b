import random
import threading
import time
import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from ckptds.identity.draws import WATCHED_CALLS
from tests.helpers import read, run_python

R = Dataset.range(100)


def jitter(x):
    return x + random.random()


def noise(x):
    rng = np.random
    return x + rng.normal()


class Augmented:
    def __len__(self):
        return 100

    def __getitem__(self, i):
        return random.choice([i, -i])


class AugmentedInBulk(Augmented):
    def __getitems__(self, indices):
        return [noise(i) for i in indices]


@contextmanager
def a_trainer_that_draws(*more):
    def train():
        while not done.wait(0.0002):
            for draw in (random.random, np.random.rand, *more):
                draw()

    done, thread = threading.Event(), threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def masked(rows):
    return np.array([row * (random.random() < 0.9) for row in rows])


def warned_while_reading(ds):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read(ds, 60)
    return [str(each.message) for each in caught if each.category is ckptds.CheckpointWarning]


@pytest.mark.parametrize(
    ("ds", "stage", "library"),
    [
        (R.map(jitter), "map(jitter)", "random"),
        (R.map(abs).map(noise).map(float).batch(4), "map(noise)", "np.random"),
        (R.map(jitter).shuffle().batch(4).distribute(2, 1), "map(jitter)", "random"),
        (R.map(noise, 3).prefetch(2), "map(noise)", "np.random"),
        (R.map(jitter).ignore_errors(), "map(jitter)", "random"),
        (R.map(lambda x: jitter(x) if x % 5 == 4 else x), "map(<lambda>)", "random"),
        (R.filter(jitter), "filter(jitter)", "random"),
        (R.random_map(lambda x, rng: noise(x), seed=0), "random_map(<lambda>)", "np.random"),
        (R.flat_map(lambda _: Dataset.range(1).map(jitter)), "map(jitter)", "random"),
        (Dataset.from_sequence(Augmented()).shuffle().map(abs), "from_sequence(Augmented)", "random"),
        (Dataset.from_sequence(AugmentedInBulk()).batch(2), "from_sequence(AugmentedInBulk)", "np.random"),
        (R.batch(4, collate=masked), "collate(masked)", "random"),
        (R.batch(4, collate=masked).shuffle(), "collate(masked)", "random"),
        (R.map(abs).batch(4, collate=masked).distribute(2, 1), "collate(masked)", "random"),
        (R.batch_by_size(lambda _: 1, 4, collate=masked).distribute(2, 1), "collate(masked)", "random"),
    ],
    ids=repr,
)
def test_a_draw_is_flagged_once_with_its_stage_and_the_way_out(ds, stage, library):
    [alone] = warned_while_reading(ds)
    with a_trainer_that_draws():
        assert warned_while_reading(ds) == [alone]
    assert alone.startswith(f"{stage} draws from the global generator of {library},")
    assert "seed=" in alone


def test_a_draw_in_a_process_worker_is_flagged_here():
    assert "map(jitter)" in warned_while_reading(R.map(jitter, 1, executor="process"))[0]
    assert "map(jitter)" in warned_while_reading(R.map(jitter, 1, executor="process").batch(4))[0]
    parts = Dataset.partitioned(lambda i: R.map(noise).batch(1), 1, num_parallel_calls=1, executor="process")
    assert "map(noise)" in warned_while_reading(parts)[0]


def slow(x, augment=False):
    time.sleep(0.002)
    return x + (np.random.rand() if augment else 0) + random.Random(x).random() + np.random.default_rng(x).normal()


def reseeding(x):
    random.seed(x)
    np.random.seed(x)
    return jitter(noise(x))


@pytest.mark.parametrize("ds", [R.map(slow), R.map(slow, 2).prefetch(4), R.filter(slow).prefetch(4)], ids=repr)
def test_the_trainers_own_draws_are_never_flagged(ds):
    with a_trainer_that_draws():
        assert warned_while_reading(ds) == []


def test_seeded_draws_are_not_flagged():
    assert warned_while_reading(R.map(reseeding)) == []
    assert warned_while_reading(R.map(lambda x: jitter(noise(x)), seed=0).map(abs)) == []
    advised = Dataset.range(100).map(Augmented().__getitem__, seed=0)
    assert warned_while_reading(advised) == []


def test_torchs_generator_is_told_from_a_functions_own():
    torch = pytest.importorskip("torch")

    def own(x):
        time.sleep(0.002)
        return torch.rand(1, generator=torch.Generator().manual_seed(x))

    with a_trainer_that_draws(lambda: torch.rand(1)):
        assert warned_while_reading(R.map(own, 2)) == []
        for function in (lambda x: torch.rand(1), lambda x: torch.empty(1).uniform_()):
            assert "of torch," in warned_while_reading(R.map(function, 2))[0]


def test_nothing_is_looked_at_after_the_first_elements(monkeypatch):
    looks = []
    monkeypatch.setattr(random, "getstate", lambda: looks.append(1))
    read(Dataset.range(1000).flat_map(lambda _: Dataset.range(2).map(lambda x: x)))
    assert 0 < len(looks) <= 2 * WATCHED_CALLS


def test_a_draw_that_no_name_shows_is_flagged_while_other_threads_only_wait():
    pytest.importorskip("torch")
    program = """
        import threading, warnings, torch
        from ckptds import Dataset

        threading.Thread(target=threading.Event().wait, daemon=True).start()
        with warnings.catch_warnings(record=True, action="always") as caught:
            list(Dataset.range(50).map(lambda x: torch.nn.functional.dropout(torch.ones(3))))
        print(caught[0].message)
    """
    assert "of torch," in run_python(program)


def test_threads_that_begin_and_give_up_tracing_side_by_side_do_not_crash():
    program = """
        import random, sys, threading
        from ckptds.identity import draws

        def draw():
            for _ in range(20):
                random.random()

        def trace():
            for _ in range(300):
                draws._Trace().call(draw, ())

        draws._MAX_EVENTS = 50
        sys.setswitchinterval(1e-6)
        threads = [threading.Thread(target=trace) for _ in range(4)]
        [each.start() for each in threads], [each.join() for each in threads]
        print("done")
    """
    assert run_python(program).strip() == "done"
