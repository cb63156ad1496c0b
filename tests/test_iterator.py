import copy
import gc
import signal
import sys
import threading
import tracemalloc
import warnings

import numpy as np
import pytest

import ckptds
from ckptds import CheckpointWarning, CorruptBlobError, Dataset, MismatchError
from tests.descriptors import open_below
from tests.helpers import Counting, plain, read, restored, state_at


class FailsOnce:
    def __init__(self, on, error=ValueError):
        self.pending, self.error = {on}, error

    def __call__(self, x):
        if x in self.pending:
            self.pending.remove(x)
            raise self.error("once")
        return x


def test_the_end_is_for_ever_and_get_next_raises_its_own_error():
    it = iter(Dataset.range(2))
    assert [it.get_next(), next(it)] == [0, 1]
    for _ in range(2):
        with pytest.raises(StopIteration):
            next(it)
        with pytest.raises(ckptds.OutOfRangeError):
            it.get_next()
    assert not issubclass(ckptds.OutOfRangeError, StopIteration)
    assert (it.position, it.advance(3)) == (2, 0)
    assert list(restored(Dataset.range(2), it.save_state())) == []


def test_every_epoch_is_whole_wherever_the_run_is_saved():
    ds = Dataset.range(10).shuffle().repeat(3)
    whole = read(ds)
    epochs = [whole[start : start + 10] for start in (0, 10, 20)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(10))] * 3
    assert len(set(map(tuple, epochs))) == 3
    for position in range(31):
        it = restored(ds, state_at(ds, position))
        assert (it.position, read(it)) == (position, whole[position:])


def test_a_chain_of_restores_joins_to_one_run():
    ds = Dataset.range(20).filter(lambda x: x % 3).shuffle(4).prefetch(2)
    blob, pieces = state_at(ds, 0), []
    for _ in range(6):
        it = restored(ds, blob)
        assert it.save_state() == blob
        pieces += read(it, 3)
        blob = it.save_state()
    assert pieces == read(ds)


def test_a_restore_takes_the_saved_epoch_and_reset_returns_to_the_iterators_own():
    ds = Dataset.range(9).shuffle()
    it = restored(ds, ds.iterator(epoch=3).save_state())
    assert read(it) == read(ds.repeat(4))[27:] == read(ds.iterator(epoch=3))
    it.reset()
    assert (it.position, read(it)) == (0, read(ds))


@pytest.mark.parametrize("convert", [bytearray, memoryview, lambda blob: np.frombuffer(blob, np.uint8)])
def test_any_bytes_like_blob_restores(convert):
    assert list(restored(Dataset.range(4), convert(state_at(Dataset.range(4), 3)))) == [3]


def test_every_flip_and_truncation_is_refused_and_changes_nothing():
    ds = Dataset.range(50).shuffle(5).prefetch(3)
    whole, blob, it = read(ds), state_at(ds, 20), ds.iterator()
    first = read(it, 3)
    flips = [blob[:i] + bytes([blob[i] ^ 1 << bit]) + blob[i + 1 :] for i in range(len(blob)) for bit in range(8)]
    for damaged in flips + [blob[:length] for length in range(len(blob))]:
        with pytest.raises(CorruptBlobError):
            it.restore_state(damaged)
    assert first + read(it, 4) == whole[:7]
    it.restore_state(blob)
    assert read(it) == whole[20:]


def test_a_warning_turned_into_an_error_changes_nothing():
    it = Dataset.range(9).map(lambda x: x + 1).iterator()
    next(it)
    with warnings.catch_warnings(action="error"), pytest.raises(CheckpointWarning):
        it.restore_state(state_at(Dataset.range(9).map(lambda x: x + 2), 5))
    assert (it.position, next(it)) == (1, 2)


def test_a_state_is_small_and_its_restore_calls_few_functions():
    def pipeline(f, g):
        return Dataset.range(1, 10**9).filter(f).map(g).shuffle(1000).batch(10)

    def counters():
        return Counting(lambda x: x % 2 == 0), Counting(lambda x: x * 3)

    it = pipeline(*counters()).iterator()
    read(it, 10_000)
    blob = it.save_state()
    f, g = counters()
    assert read(restored(pipeline(f, g), blob, verify=False), 1) == read(it, 1)
    assert len(blob) <= 2048
    assert f.calls <= 4200
    assert g.calls <= 1100


def test_a_huge_shuffle_advances_and_restores_in_constant_memory():
    ds = Dataset.range(10**12).shuffle().repeat().batch(64)
    tracemalloc.start()
    try:
        it = iter(ds)
        next(it)
        assert it.advance(10**11) == 10**11
        again = restored(ds, it.save_state())
        assert plain(next(again)) == plain(next(it)) == plain(ds[10**11 + 1])
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_positions_beyond_64_bits_are_kept():
    it = iter(Dataset.counter())
    it.advance(2**70)
    assert next(restored(Dataset.counter(), it.save_state())) == 2**70


@pytest.mark.parametrize(
    ("after", "most_calls"),
    [
        (lambda ds: ds.batch(4), 0),
        (lambda ds: ds.shuffle().shard(2, 1).repeat(), 0),
        (lambda ds: ds.enumerate().skip(3).take(900).prefetch(2), 0),
        (lambda ds: ds.shuffle(10), 10),
        (lambda ds: ds.window(4, 2), 4),
        (lambda ds: Dataset.range(9).flat_map(lambda _: ds), 0),
        (lambda ds: Dataset.sample_from_datasets([ds, Dataset.zip(ds, ds)]), 0),
    ],
)
def test_advance_calls_no_map_whose_result_nothing_needs(after, most_calls):
    function = Counting(lambda x: x)
    assert after(Dataset.range(1000).map(function)).iterator().advance(200) == 200
    assert function.calls <= most_calls


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("error", [ValueError, IndexError, StopIteration])
def test_an_error_comes_at_its_element_and_loses_nothing(error, workers):
    ds = Dataset.range(8).map(FailsOnce(5, error), workers)
    it = ds.iterator()
    assert read(it, 5) == [0, 1, 2, 3, 4]
    before = it.save_state()
    with pytest.raises(RuntimeError if error is StopIteration else error) as caught:
        next(it)
    assert "position 5" in caught.value.__notes__[-1]
    assert it.save_state() == before
    assert read(it) == [5, 6, 7]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize(
    "after",
    [
        lambda ds: ds.shuffle(4).batch(3),
        lambda ds: ds.scan(0, lambda total, x: (total + x, total)),
        lambda ds: Dataset.zip(Dataset.counter(), ds),
        lambda ds: ds.cache().repeat(2),
        lambda ds: ds.interleave(Dataset.range, 3),
        lambda ds: ds.group_by_window(lambda x: x % 2, lambda _, window: window, 3),
    ],
)
def test_trying_again_after_an_error_gives_the_unbroken_stream(after, error):
    it, seen = after(Dataset.range(15).map(FailsOnce(9, error))).iterator(), []
    with pytest.raises(error):
        for element in it:
            seen.append(plain(element))
    assert seen + read(it) == read(after(Dataset.range(15)))


@pytest.mark.parametrize("workers", [None, 2])
def test_advance_steps_over_a_failing_batch(workers):
    it = Dataset.range(8).map(lambda x: x + 0 // (x - 3), workers).batch(2).prefetch(2).iterator()
    assert read(it, 1) == [[0, 1]]
    with pytest.raises(ZeroDivisionError):
        next(it)
    assert (it.advance(1), read(it)) == (1, [[4, 5], [6, 7]])


def test_stop_iteration_from_a_function_is_an_error_in_advance_and_in_a_restore():
    def make(function):
        return Dataset.range(9).flat_map(lambda x: Dataset.range(function(x) + 2))

    with pytest.raises(RuntimeError, match="StopIteration"):
        make(FailsOnce(1, StopIteration)).iterator().advance(5)
    with pytest.raises(RuntimeError, match="StopIteration"):
        restored(make(FailsOnce(1, StopIteration)), state_at(make(FailsOnce(-1, StopIteration)), 3))


def test_a_signal_handler_saves_the_position_before_the_element_in_flight():
    blobs = []

    def interrupting(x):
        if x == 13:
            signal.raise_signal(signal.SIGUSR1)
        return x

    ds = Dataset.range(30).map(interrupting).shuffle(5).batch(2)
    it = ds.iterator()
    previous = signal.signal(signal.SIGUSR1, lambda *_: blobs.append((it.position, it.save_state())))
    try:
        whole = read(it)
        [(position, blob)] = blobs
        assert read(restored(ds, blob)) == whole[position:]
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_states_saved_from_another_thread_are_all_valid():
    ds = Dataset.range(60_000).shuffle(7).batch(3)
    it, blobs, whole = ds.iterator(), set(), []
    reader = threading.Thread(target=lambda: whole.extend(read(it)))
    reader.start()
    while reader.is_alive():
        blobs.add(it.save_state())
    assert len(blobs) > 1
    for blob in list(blobs)[:50]:
        again = restored(ds, blob)
        position = again.position
        assert read(again, 5) == whole[position : position + 5]


def test_threads_that_share_an_iterator_get_each_element_once():
    it, seen = Dataset.range(20_000).map(lambda x: x).iterator(), []
    threads = [threading.Thread(target=lambda: seen.extend(list(it))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(20_000))


def test_a_closed_iterator_is_not_taken_for_an_ended_one_and_can_be_reopened():
    with iter(Dataset.range(5).prefetch(2)) as it:
        next(it)
    with pytest.raises(ValueError, match="closed"):
        next(it)
    it.restore_state(it.save_state())
    assert list(it) == [1, 2, 3, 4]


def test_an_iterator_refuses_to_be_copied():
    with pytest.raises(TypeError, match="save_state"):
        copy.copy(iter(Dataset.range(1)))


def test_reading_a_reshuffling_dataset_twice_warns_once():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for ds in Dataset.range(4).shuffle(reshuffle_each_iteration=False), Dataset.range(4).shuffle().cache():
            assert list(ds) == list(ds)
        ds = Dataset.range(4).shuffle(2).batch(2)
        list(ds), list(ds.iterator()), next(iter(ds))
        assert not caught
        list(ds), list(ds)
    assert ["epoch 0" in str(warning.message) for warning in caught] == [True]


def test_a_replay_that_goes_astray_is_refused():
    flips = iter(np.random.default_rng(0).random(10_000) < 0.5)
    ds = Dataset.range(1000).filter(lambda _: next(flips)).shuffle(50)
    with pytest.raises(MismatchError, match=r"shuffle.*not deterministic"):
        restored(ds, state_at(ds, 130))


def interrupting(countdown):
    """A profile hook that raises at the n-th call or return inside ckptds, which is where Python delivers signals."""

    def interrupt(frame, event, argument):
        nonlocal countdown
        if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith("ckptds"):
            countdown -= 1
            if not countdown:
                raise KeyboardInterrupt

    return interrupt


@pytest.mark.parametrize(
    "ds",
    [
        Dataset.range(3000).map(abs),
        Dataset.range(1500).shuffle(5).batch(3).unbatch().map(int).repeat(2),
        Dataset.range(1000).interleave(lambda x: Dataset.range(x, x + 3), 2).map(abs, 2).prefetch(2),
    ],
)
def test_an_interrupt_at_any_instant_leaves_a_valid_position(ds):
    whole, it = read(ds), ds.iterator()
    for countdown in np.random.default_rng(0).integers(1, 45, 900).tolist():
        before = it.position

        try:
            sys.setprofile(interrupting(countdown))
            element = next(it)
        except KeyboardInterrupt:
            element = None
        finally:
            sys.setprofile(None)
        position = it.position
        assert (element, position) in [(None, before), (whole[before], before + 1)]
        if countdown % 2:
            assert next(it) == whole[position]
            it.advance(0)  # So that the next call takes the slow path.
    position = it.position
    assert read(it) == whole[position:]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupts_while_files_open_and_close_lose_no_line_and_no_descriptor(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"{name}\n")
    lines = []
    with iter(ckptds.read_lines(str(tmp_path / "*.txt")).repeat()) as it:
        for countdown in range(1, 400):
            try:
                sys.setprofile(interrupting(countdown))
                lines.append(next(it))
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            lines.append(next(it))
    gc.collect()
    assert lines == ["ab"[index % 2] for index in range(len(lines))]
    assert open_below(tmp_path) == []
