import os
import subprocess
import sys
from collections import UserList, namedtuple
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.files.formats import state_at
from tests.helpers import restored

Pair = namedtuple("Pair", "a b")


class Calls:
    """On a class, so that it is no part of a function's fingerprint."""

    count = 0


def square(number):
    Calls.count += 1
    return number * number


def squares(path, count=6):
    return Dataset.range(count).map(square).cache(path, verify=False)


SQUARES = [number * number for number in range(6)]


@pytest.fixture
def path(tmp_path):
    Calls.count = 0
    return tmp_path / "cache"


def test_the_input_runs_once_over_epochs_and_datasets(path):
    assert list(squares(path).repeat(2)) == SQUARES * 2
    assert list(squares(path)) == list(Dataset.load(path)) == SQUARES
    assert Calls.count == 6


def test_the_file_appears_at_the_last_element_and_not_before(path):
    assert list(squares(path).take(5)) == SQUARES[:5]
    assert os.listdir(path.parent) == []
    assert list(squares(path).take(6)) == SQUARES
    assert os.listdir(path.parent) == ["cache"]


@pytest.mark.parametrize("kept", [0, 4])
def test_a_stream_of_unknown_length_is_cached_at_its_end(kept, path):
    dataset = Dataset.range(6).filter(lambda number: number < kept).cache(path)
    assert list(dataset) == list(Dataset.load(path)) == list(dataset) == list(range(kept))


@pytest.mark.parametrize("position", range(7))
def test_a_state_is_the_same_cold_warm_or_in_memory_and_restores_into_each(position, path):
    cold = state_at(squares(path), position)
    path.unlink(missing_ok=True)
    assert list(restored(squares(path), cold)) == SQUARES[position:]
    assert list(Dataset.load(path)) == SQUARES
    assert state_at(squares(path), position) == cold == state_at(squares(None), position)
    assert list(restored(squares(path), cold)) == SQUARES[position:]


def test_passes_the_core_checks_cold_and_warm(tmp_path):
    from ckptds.testing import run_core_tests

    fresh = (tmp_path / str(number) for number in range(10**6))
    run_core_tests(lambda: squares(next(fresh)), lambda: squares(next(fresh), 7), 6)
    run_core_tests(lambda: squares(tmp_path / "warm"), lambda: squares(tmp_path / "other", 7), 6)


def test_cold_and_warm_elements_agree_and_changing_one_changes_nothing(path):
    dataset = Dataset.range(2).map(lambda n: Pair(np.arange(6).reshape(2, 3).T, [n])).cache(path)
    seen = []
    for element in dataset.repeat(3):
        seen.append((type(element), element.a.strides, element.a.tolist(), list(element.b)))
        element.a[:] = 0
        element.b.clear()
    assert seen[:2] == seen[2:4] == seen[4:]


def test_it_holds_epoch_zero_whichever_epoch_fills_it(path):
    shuffled = Dataset.range(20).shuffle(seed=1)
    assert list(shuffled.cache(path).iterator(epoch=3)) == list(shuffled.iterator(epoch=0))


def test_random_access_fills_the_file_first(path):
    assert squares(path)[4] == 16
    assert list(squares(path).shuffle(seed=1)) == [n * n for n in Dataset.range(6).shuffle(seed=1)]
    assert Calls.count == 6


def test_several_iterators_fill_it_at_once(path):
    assert list(zip(squares(path), squares(path), strict=True)) == list(zip(SQUARES, SQUARES, strict=True))
    assert (os.listdir(path.parent), list(Dataset.load(path))) == (["cache"], SQUARES)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Dataset.range(7).map(square), "range has .*7.*but the file has .*6"),
        (lambda: Dataset.range(6).map(abs), "abs.*but the file has .*square"),
        (lambda: Dataset.range(6), "the file has map"),
    ],
)
def test_another_pipeline_is_refused(other, message, path):
    list(squares(path))
    with pytest.raises(ckptds.MismatchError, match=f"{message}.*Delete the file"):
        list(other().cache(path))


def test_edited_source_files_are_refused(path, write):
    dataset = ckptds.read_lines(write("a\n")).cache(path)
    assert list(dataset) == ["a"]
    write("b\n")
    with pytest.raises(ckptds.MismatchError, match="whose content has changed"):
        list(dataset)


@pytest.mark.parametrize("make", [Path.touch, lambda path: path.write_text("notes"), Dataset.range(6).save])
def test_a_file_that_is_not_a_cache_is_never_overwritten(make, path):
    filling = iter(squares(path))
    next(filling)
    make(path)
    before = path.read_bytes()
    for each in (filling, squares(path)):
        with pytest.raises(ckptds.CheckpointError, match="another filename"):
            list(each)
    assert path.read_bytes() == before


def test_a_killed_writer_leaves_nothing_to_clean(path):
    script = f"""
import os, ckptds
iterator = iter(ckptds.Dataset.range(100_000).cache({str(path)!r}))
iterator.advance(50_000)
print(iterator.save_state().hex(), flush=True)
os.kill(os.getpid(), 9)
"""
    root = Path(ckptds.__file__).parents[1]
    state = bytes.fromhex(subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=root).stdout.decode())
    assert len(os.listdir(path.parent)) == 1 and not path.exists()
    iterator = restored(Dataset.range(100_000).cache(path), state)
    assert list(islice(iterator, 2)) == [50_000, 50_001]
    iterator.advance(10**6)
    assert (os.listdir(path.parent), len(Dataset.load(path))) == (["cache"], 100_000)


def test_what_cannot_be_cached_or_wrapped_says_so(path):
    with pytest.raises(ckptds.NotSerializableError, match="element 1"):
        list(Dataset.from_sequence([1, object()]).cache(path))
    with pytest.raises(ckptds.NotSerializableError, match="one machine"):
        ckptds.wrap_dataset(Dataset.range(3).cache(path))
    for filename in (path.parent, "memory://cache"):
        with pytest.raises(ValueError, match="filename must"):
            squares(filename)


def scaled(path, scale, **options):
    """A fingerprint cannot see into `scale`."""
    return Dataset.range(20).map(lambda number: square(number) * scale[0]).cache(path, **options)


@pytest.mark.parametrize("then", [lambda ds: ds, Dataset.shuffle])
def test_a_warm_file_is_checked_once_against_a_few_elements_and_served(path, then):
    filled = list(then(scaled(path, UserList([1]))).repeat(2))
    assert list(then(scaled(path, UserList([1]))).repeat(2)) == filled
    assert Calls.count == 20 + 8
    with pytest.warns(ckptds.CheckpointWarning, match="other first elements.*Delete the file.*verify=False") as caught:
        assert list(then(scaled(path, UserList([2]))).repeat(2)) == filled
    assert (len(caught), Calls.count) == (1, 20 + 8 + 8)
    assert list(then(scaled(path, UserList([2]), verify=False)).repeat(2)) == filled
    assert Calls.count == 20 + 8 + 8
    path.unlink()
    assert list(then(scaled(path, UserList([2]))).repeat(2)) == [2 * number for number in filled]


def test_an_error_in_the_check_of_a_warm_file_is_a_warning(path):
    filled = list(scaled(path, UserList([1])))
    with pytest.warns(ckptds.CheckpointWarning, match="raised IndexError"):
        assert list(scaled(path, UserList())) == filled


def test_the_file_describes_the_code_that_filled_it_and_not_an_earlier_look(path):
    def build(config):
        return Dataset.range(20).map(lambda number: min(number, config["most"])).cache(path)

    ds = build(config := {"most": 15})
    next(iter(ds))
    config["most"] = 16
    assert max(ds) == max(build({"most": 16})) == 16
    with pytest.raises(ckptds.MismatchError, match="captured values"):
        list(build({"most": 15}))
    config["most"] = 17
    assert max(ds) == 16  # Later epochs of the dataset that filled it go on.
