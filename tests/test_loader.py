"""Loader, against the epochs that `ds.iterator(epoch=k)` yields."""

import pickle
import subprocess
import sys
import threading
from itertools import cycle, islice

import pytest

import ckptds
from ckptds import Dataset, Loader

LENGTH = 5
PIPELINES = {
    "known": lambda: Dataset.range(LENGTH).shuffle(seed=1),
    "unknown": lambda: Dataset.range(2 * LENGTH).filter(lambda x: x % 2).shuffle(3, seed=1),
    "prefetched": lambda: Dataset.range(LENGTH).random_map(lambda x, rng: rng.random(), 2, seed=1).prefetch(2),
}


@pytest.fixture(params=PIPELINES)
def ds(request):
    return PIPELINES[request.param]()


def epochs(ds, count=4):
    return [list(ds.iterator(epoch=epoch)) for epoch in range(count)]


def after(ds, steps):
    """A loader that has handed out `steps` batches, and has not been asked for another."""
    loader = Loader(ds)
    while steps:
        steps -= len(list(islice(loader, steps)))
    return loader


def restored(ds, state, **options):
    loader = Loader(ds, **options)
    loader.load_state_dict(state)
    return loader


def test_each_pass_is_the_next_epoch_in_a_new_order(ds):
    loader = Loader(ds)
    passes = [(loader.epoch, list(loader)) for _ in range(4)]
    assert passes == list(enumerate(epochs(ds)))
    assert passes[0][1] != passes[1][1]


@pytest.mark.parametrize("steps", range(2 * LENGTH + 1))
def test_a_pass_gives_the_rest_of_its_epoch_with_or_without_a_restore(ds, steps):
    epoch, done = divmod(steps, LENGTH)
    rest, *whole = epochs(ds, epoch + 3)[epoch:]
    original = after(ds, steps)
    state = original.state_dict()
    used = after(ds, 7)
    used.load_state_dict(state)
    again = restored(ds, restored(ds, state).state_dict())
    assert [loader.epoch for loader in (used, again)] == [epoch, epoch]
    for loader in (original, restored(ds, state), used, again):
        assert [list(loader) for _ in range(3)] == [rest[done:], *whole]


def test_a_state_saved_after_a_whole_pass_resumes_with_the_next_epoch(ds):
    loader = Loader(ds)
    list(loader)
    assert list(restored(ds, loader.state_dict())) == epochs(ds)[1]


def test_a_restore_after_every_batch_joins_to_one_run(ds):
    state, seen = Loader(ds).state_dict(), []
    for _ in range(3 * LENGTH):
        loader = restored(ds, state)
        seen.append((loader.epoch, next(iter(loader))))
        state = loader.state_dict()
    assert seen == [(epoch, batch) for epoch, batches in enumerate(epochs(ds, 3)) for batch in batches]


def test_asking_for_the_epoch_changes_neither_the_pass_nor_the_state(ds):
    loader, seen = Loader(ds), []
    for batch in loader:
        state = loader.state_dict()
        seen.append((batch, loader.epoch, loader.epoch))
        assert loader.state_dict() == state
    assert seen == [(batch, *[int(index == LENGTH - 1)] * 2) for index, batch in enumerate(epochs(ds)[0])]
    assert list(loader) == epochs(ds)[1]


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize("steps", [LENGTH, LENGTH + 2])
def test_a_restore_takes_hold_in_a_pass_that_has_begun(ds, taken, steps):
    loader = Loader(ds)
    batches = iter(loader)
    list(islice(batches, taken))
    loader.load_state_dict(after(ds, steps).state_dict())
    assert list(batches) == epochs(ds)[1][steps - LENGTH :]


def test_a_pass_whose_epoch_is_over_stays_ended(ds):
    loader = Loader(ds)
    overtaken, finished = iter(loader), iter(loader)
    assert [next(overtaken), *finished] == epochs(ds)[0]
    assert list(overtaken) == list(finished) == []
    assert list(loader) == epochs(ds)[1]


@pytest.mark.parametrize("error", [ValueError, StopIteration])
def test_an_error_neither_ends_a_pass_nor_loses_a_batch(error):
    failures = [error, error]

    def flaky(x):
        if x == 2 and failures:
            raise failures.pop()
        return x

    loader = Loader(Dataset.range(4).map(flaky))
    batches = iter(loader)
    assert [next(batches), next(batches)] == [0, 1]
    for ask in (lambda: loader.epoch, lambda: next(batches)):
        with pytest.raises((ValueError, RuntimeError)):
            ask()
    assert list(batches) == [2, 3]


def test_a_passing_error_at_an_epochs_end_never_gives_the_old_epoch():
    failures = [OSError]

    def wanted(x):
        if x == 2 and failures:
            raise failures.pop()
        return x < 2

    loader = after(Dataset.range(3).filter(wanted), 2)
    with pytest.raises(OSError):
        _ = loader.epoch
    assert loader.epoch == 1


@pytest.mark.parametrize("steps", range(2 * LENGTH + 2))
def test_advance_goes_where_reading_would_and_reset_goes_back(ds, steps):
    loader = Loader(ds)
    assert loader.advance(steps) == steps and loader.dataset is ds
    epoch, done = divmod(steps, LENGTH)
    for each in (loader, after(ds, steps), restored(ds, loader.state_dict())):
        assert (each.epoch, each.position, list(each)) == (epoch, done, epochs(ds)[epoch][done:])
    loader.reset()
    assert (loader.epoch, loader.position, list(loader)) == (0, 0, epochs(ds)[0])


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 3}], ids=str)
def test_nothing_is_skipped_or_read_in_an_empty_dataset(options):
    loader = Loader(Dataset.range(0), **options)
    assert (loader.advance(5), list(loader)) == (0, [])


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("steps", [3, LENGTH, 7])
def test_epochs_of_so_many_steps_go_on_through_the_data_and_resume_anywhere(ds, steps, endless):
    stream = [batch for epoch in epochs(ds, 8) for batch in epoch]
    ds = ds.repeat() if endless else ds
    loader, states = Loader(ds, steps_per_epoch=steps), []
    assert len(loader) == steps
    for epoch in range(2):
        assert [(states.append(loader.state_dict()), batch)[1] for batch in loader] == stream[epoch * steps :][:steps]
    for done, state in enumerate(states, 1):
        skipped = Loader(ds, steps_per_epoch=steps)
        skipped.advance(done)
        for loader in (restored(ds, state, steps_per_epoch=steps), skipped):
            end = (done // steps + 1) * steps
            assert (loader.epoch, loader.position) == divmod(done, steps)
            assert [list(loader), list(loader)] == [stream[done:end], stream[end : end + steps]]


def test_epochs_of_so_many_steps_resume_on_another_world_size():
    ds = Dataset.range(12).shuffle(seed=1).batch(4)
    first = Loader(ds.distribute(2, 1), steps_per_epoch=2)
    list(first), list(first)
    ranks = [restored(ds.distribute(4, rank), first.state_dict(), steps_per_epoch=2) for rank in range(4)]
    rows = [[int(share[0]) for share in shares] for shares in zip(*ranks, strict=True)]
    assert rows == [batch.tolist() for batch in epochs(ds)[1][1:]]


def test_take_over_repeat_warns_when_the_data_starts_over_and_the_advice_reaches_every_row():
    batches = Dataset.range(40).shuffle(4).repeat().batch(2).distribute(1, 0)
    loader = Loader(batches.take(5).prefetch(1))
    list(loader)
    with pytest.warns(ckptds.CheckpointWarning, match="steps_per_epoch"):
        list(loader)
    loader = Loader(batches, steps_per_epoch=5)
    assert sorted(row for _ in range(4) for batch in loader for row in batch) == list(range(40))


@pytest.mark.parametrize("ds", [Dataset.counter().take(3), Dataset.range(9).take(3), Dataset.range(1).repeat(3)])
def test_other_uses_of_take_and_repeat_are_not_warned_of(ds):
    loader = Loader(ds)
    assert list(loader) == list(loader)


def test_passes_over_an_empty_dataset_are_empty():
    loader = Loader(Dataset.range(0))
    assert [list(loader), list(loader), loader.epoch] == [[], [], 2]


def test_none_is_a_batch_like_any_other():
    assert list(Loader(Dataset.from_sequence([None, None]))) == [None, None]


def test_an_endless_dataset_stays_in_epoch_0_and_is_not_read_to_say_so():
    calls = []
    loader = after(Dataset.counter().map(calls.append), 3)
    assert (loader.epoch, calls) == (0, [0, 1, 2])


def test_len_is_that_of_a_whole_epoch_where_it_is_known():
    assert len(after(PIPELINES["known"](), 2)) == LENGTH
    unknown = Loader(PIPELINES["unknown"]())
    assert unknown
    with pytest.raises(TypeError, match="filter"):
        len(unknown)


def test_the_state_is_one_blob_under_one_key_even_before_the_first_pass(ds):
    for loader in (Loader(ds), after(ds, 7)):
        assert {key: type(value) for key, value in loader.state_dict().items()} == {"ckptds_state": bytes}


@pytest.mark.parametrize(
    ("state", "error"),
    [
        ({}, ckptds.CorruptBlobError),
        (b"a bare blob", ckptds.CorruptBlobError),
        ({"ckptds_state": b"damaged"}, ckptds.CorruptBlobError),
        (Loader(Dataset.range(9)).state_dict(), ckptds.MismatchError),
    ],
    ids=["no key", "no dict", "damaged", "other pipeline"],
)
def test_a_failed_restore_changes_nothing(ds, state, error):
    loader = after(ds, LENGTH + 1)
    with pytest.raises(error):
        loader.load_state_dict(state)
    assert list(loader) == epochs(ds)[1][1:]


def test_the_store_keeps_the_epoch(ds, tmp_path):
    ckptds.CheckpointStore(tmp_path).save(7, after(ds, LENGTH + 2))
    loader = Loader(ds)
    ckptds.CheckpointStore(tmp_path).restore(loader)
    assert (loader.epoch, list(loader)) == (1, epochs(ds)[1][2:])


@pytest.mark.parametrize("by_default", [False, True])
def test_an_adapted_batch_size_holds_from_the_restore_on(by_default):
    rows = Dataset.range(10).shuffle(seed=2)
    state = after(rows.batch(2), 2).state_dict()
    with pytest.raises(ckptds.MismatchError, match="adapt=True"):
        restored(rows.batch(3), state)
    loader = Loader(rows.batch(3), adapt=by_default)
    loader.load_state_dict(state, **({} if by_default else {"adapt": True}))
    first, second, *_ = epochs(rows)
    assert [batch.tolist() for batch in loader] == [first[4:7], first[7:]]
    assert [batch.tolist() for batch in loader] == [second[:3], second[3:6], second[6:9], second[9:]]


def test_adapted_weights_hold_from_the_start_of_the_next_epoch():
    def mixture(weight):
        sources = {"a": Dataset.range(40), "b": Dataset.range(100, 140)}
        return Dataset.sample_from_datasets(sources, {"a": weight, "b": 1}).shuffle(8)

    loader = restored(mixture(5), after(mixture(1), 30).state_dict(), adapt=True)
    assert len(list(loader)) == 50
    assert list(loader) == epochs(mixture(5))[1]


def parts():
    return Dataset.partitioned(lambda part: Dataset.range(10 * part, 10 * part + 3).shuffle(seed=part).batch(1), 4)


def test_a_state_of_some_parts_is_refused_at_save_time():
    with pytest.raises(ckptds.CheckpointError, match="gather="):
        Loader(parts().distribute(2, 0)).state_dict()


@pytest.mark.parametrize("steps", range(5))
def test_a_gathered_state_restores_on_another_world_size(steps):
    second = Loader(parts().distribute(2, 1))
    first = Loader(parts().distribute(2, 0), gather=lambda blob: [blob, second._own_state()])
    for _ in range(steps):
        assert first.epoch in (0, 1)  # As when only rank 0 logs.
        next(iter(first)), next(iter(second))
    epoch, done = divmod(steps, 3)
    ranks = [restored(parts().distribute(4, rank), first.state_dict()) for rank in range(4)]
    rows = [[int(share[0]) for share in shares] for shares in zip(*ranks, strict=True)]
    assert rows == [batch.tolist() for batch in epochs(parts())[epoch][done:]]


def test_a_state_that_is_whole_on_each_rank_needs_no_gathering():
    batches = Dataset.range(8).batch(4)
    state = after(batches.distribute(2, 1), 1).state_dict()
    assert [batch.tolist() for batch in restored(batches, state)] == [[4, 5, 6, 7]]
    assert restored(parts(), Loader(parts().distribute(1, 0)).state_dict()).epoch == 0


def test_close_stops_the_threads_and_keeps_the_state():
    ds = Dataset.range(100).prefetch(2)
    before = set(threading.enumerate())
    with after(ds, 1) as loader:
        started = {thread for thread in set(threading.enumerate()) - before if thread.name == "ckptds"}
    for thread in started:
        thread.join(10)
    assert started and not any(thread.is_alive() for thread in started)
    with pytest.raises(ValueError, match="closed"):
        list(loader)
    assert next(iter(restored(ds, loader.state_dict()))) == 1


def test_bad_arguments_are_refused_at_once():
    for make in (lambda: Loader([1]), lambda: Loader(parts(), gather=1), lambda: Loader(parts(), adapt="yes")):
        with pytest.raises(TypeError, match="Loader"):
            make()
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(Loader(Dataset.range(1)))


def test_a_state_dict_given_to_restore_state_points_to_load_state_dict():
    loader = Loader(Dataset.range(1))
    with pytest.raises(TypeError, match="load_state_dict"):
        loader.restore_state(loader.state_dict())


def test_a_loader_imports_no_integration():
    code = "import sys, ckptds; list(ckptds.Loader(ckptds.Dataset.range(2))); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "ckptds.loader" in modules
    assert not {"ckptds.integrations", "torch", "lightning", "jax", "orbax"} & set(modules)


def test_itertools_cycle_is_warned_of_and_the_advice_resumes():
    ds = Dataset.range(5).shuffle(seed=1)
    with pytest.warns(ckptds.CheckpointWarning, match="while True: yield from loader"):
        next(cycle(Loader(ds)))
    assert [n for n, _ in zip(Loader(ds), cycle("ab"), strict=False)] == list(ds)

    def endless(loader):
        while True:
            yield from loader

    batches, resumed = endless(loader := Loader(ds)), Loader(ds)
    list(islice(batches, 7))
    resumed.restore_state(loader.save_state())
    assert list(islice(endless(resumed), 9)) == list(islice(batches, 9))


def test_a_subclass_may_keep_its_own_dataset_and_position():
    class Own(Loader):
        def __init__(self, ds):
            super().__init__(ds)
            self.dataset, self.position = "mine", -1

    loader = Own(Dataset.range(3))
    assert (list(loader), loader.dataset, loader.position) == ([0, 1, 2], "mine", -1)


def test_a_refusal_over_the_repeat_of_steps_per_epoch_names_that_argument():
    with pytest.raises(ckptds.MismatchError, match="steps_per_epoch"):
        Loader(Dataset.range(5)).restore_state(Loader(Dataset.range(5), steps_per_epoch=3).save_state())
