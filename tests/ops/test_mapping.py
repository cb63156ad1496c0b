import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from ckptds import Dataset
from ckptds.testing import run_core_tests
from tests.helpers import Counting, read, restored, run_python, state_at

R = Dataset.range(40)
WAYS = [{}, {"num_parallel_calls": 2}, {"num_parallel_calls": 2, "executor": "process"}]


def draw(x):
    return x, random.random(), np.random.rand(), np.random.randn()


def test_a_seed_fixes_the_global_draws_by_element_and_epoch_however_the_map_runs():
    ds = R.map(draw, seed=1)
    first = read(ds)
    assert len({value for element in first for value in element[1:]}) == 120
    assert read(R.map(draw, 2, executor="process", seed=1)) == first == [ds[i] for i in range(40)]
    assert read(R.map(lambda xs: list(map(draw, xs)), seed=1, batch_size=8)) == first
    assert read(ds.iterator(epoch=1)) == read(ds.repeat(2))[40:] != first
    assert read(R.map(draw, seed=2)) != first
    run_core_tests(lambda: R.map(draw, seed=1).shuffle(5).batch(3))


def test_a_seeded_map_leaves_the_callers_generators_alone():
    torch = pytest.importorskip("torch")

    def trainer_draws(ds):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [(draw(0), torch.rand(1).item()) for _ in ds]

    ds = R.map(lambda x: (draw(x), torch.rand(1).item()), seed=1)
    assert trainer_draws(ds) == trainer_draws(R)
    assert read(ds) == read(ds) and len({value for _, value in read(ds)}) == 40


def test_a_function_that_imports_torch_too_late_to_be_seeded_is_an_error_and_init_mends_it():
    pytest.importorskip("torch")
    program = """
        from ckptds import Dataset
        def draw(x):
            import torch
            return torch.rand(1).item()
        try:
            next(iter(Dataset.range(2).map(draw, seed=0)))
        except ValueError as error:
            print(error)
        ds = Dataset.range(2).map(draw, 1, executor="process", seed=0, init=lambda: __import__("torch"))
        assert list(ds) == list(Dataset.range(2).map(draw, seed=0))
    """
    assert "init=" in run_python(program)


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda: R.map(draw, 2, seed=1),
        lambda: R.map(draw, executor=ThreadPoolExecutor(1), seed=1),
        lambda: R.map(draw, seed=1).ignore_errors().prefetch(2),
        lambda: R.map(draw, seed=1).map(lambda *x: x, 2),
        lambda: R.interleave(lambda _: R.map(draw, seed=1), num_parallel_calls=2),
    ],
)
def test_a_seeded_map_on_a_thread_of_the_trainers_process_is_refused(pipeline):
    with pytest.raises(ValueError, match="executor='process'"):
        read(pipeline())


@pytest.mark.parametrize("ahead", [lambda ds: ds.prefetch(2), lambda ds: ds.map(str, 2)])
def test_it_is_refused_at_the_start_though_its_turn_comes_later(ahead):
    late = R.concatenate(R.map(draw, seed=1))
    with pytest.raises(ValueError, match="executor='process'"):
        next(iter(ahead(late)))


def test_a_seeded_map_may_run_in_an_inner_dataset_on_a_process():
    def pipeline(**how):
        return Dataset.range(3).interleave(lambda _: Dataset.range(9).map(draw, seed=1).prefetch(2 * bool(how)), **how)

    assert read(pipeline(num_parallel_calls=2, executor="process")) == read(pipeline())


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("op", ["map", "random_map", "interleave", "partitioned"])
def test_init_runs_once_in_each_process_before_the_function(op, how, tmp_path):
    def init():
        with open(tmp_path / str(os.getpid()), "a") as file:
            file.write("x")

    def inits(*_):
        return len((tmp_path / str(os.getpid())).read_text())

    ds = {
        "map": lambda: R.map(inits, init=init, **how),
        "random_map": lambda: R.random_map(inits, seed=0, init=init, **how),
        "interleave": lambda: Dataset.range(5).interleave(lambda _: Dataset.range(3).map(inits), init=init, **how),
        "partitioned": lambda: Dataset.partitioned(lambda _: Dataset.range(3).map(inits).batch(1), 4, init=init, **how),
    }[op]()
    assert set(np.ravel(read(ds.repeat(2)))) == {1}


def test_a_failing_init_is_not_taken_for_a_bad_element():
    with pytest.raises(ZeroDivisionError):
        read(R.map(abs, init=lambda: 1 / 0).ignore_errors())


def doubled(elements):
    return [2 * x for x in elements]


@pytest.mark.parametrize("how", WAYS)
def test_a_batch_size_changes_neither_the_stream_nor_the_state(how):
    def pipeline(size):
        return R.filter(lambda x: x % 7).map(doubled, batch_size=size, **how).shuffle(4).shard(2, 1).batch(3)

    expected = read(R.filter(lambda x: x % 7).map(lambda x: 2 * x).shuffle(4).shard(2, 1).batch(3))
    assert read(pipeline(5)) == expected
    assert read(restored(pipeline(64), state_at(pipeline(5), 2))) == expected[2:]
    assert state_at(pipeline(1), 2) == state_at(pipeline(64), 2)


def test_a_batched_map_passes_the_core_checks():
    run_core_tests(lambda: R.filter(lambda x: x % 7).map(doubled, batch_size=6).shuffle(4))
    run_core_tests(lambda: R.map(doubled, batch_size=6).shuffle().map(doubled, batch_size=3).batch(4).distribute(2, 1))


@pytest.mark.parametrize("how", WAYS)
def test_the_function_gets_whole_lists(how):
    sizes = read(Dataset.range(640).map(lambda xs: [len(xs)] * len(xs), batch_size=16, **how))
    assert max(sizes) == 16 and sizes.count(16) > 500


def test_a_restore_computes_no_more_than_with_a_plain_map():
    def computed(size):
        function = Counting(lambda x: x)
        mapped = (lambda xs: list(map(function, xs))) if size else function
        ds = Dataset.range(10_000).filter(bool).map(mapped, batch_size=size).shuffle(500)
        blob = state_at(ds, 2900)
        function.calls = 0
        restored(ds, blob)
        return function.calls

    assert computed(32) <= computed(None) + 2 * 32  # The buffer, and the first rows, each rounded up.


@pytest.mark.parametrize("how", WAYS)
def test_a_failure_in_a_list_is_pinned_on_its_element(how):
    ds = Dataset.from_sequence(["1", "2", "x", "4", "5"]).map(lambda xs: list(map(int, xs)), batch_size=4, **how)
    with ds.iterator() as it:
        assert read(it, 2) == [1, 2]
        with pytest.raises(ValueError, match="on the element 'x'"):
            next(it)
        it.advance(1)
        assert read(it) == [4, 5]
    assert read(ds.map(doubled, batch_size=3).ignore_errors(False)) == [2, 4, 8, 10]


def test_an_error_of_the_input_waits_for_the_elements_before_it():
    it = Dataset.from_sequence([1, 1, 0, 1]).map(lambda x: 1 // x).map(doubled, batch_size=4).iterator()
    assert read(it, 2) == [2, 2]
    with pytest.raises(ZeroDivisionError):
        next(it)


@dataclass
class Row:
    text: str


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("kind", [dict, Row])
def test_a_failed_call_that_changed_its_list_in_place_leaves_the_elements_as_they_were(kind, how):
    def parsed(rows):
        fields = [row if kind is dict else vars(row) for row in rows]
        for each in fields:
            each["text"] += "0"
        return [int(each["text"]) for each in fields]

    ds = Dataset.from_sequence(list("12x456")).map(lambda text: kind(text=text)).map(parsed, batch_size=4, **how)
    assert read(ds.ignore_errors(False)) == [10, 20, 40, 50, 60]
    with pytest.raises(ValueError, match="'x0'"):
        read(ds)


def test_a_function_that_gives_too_many_results_is_an_error():
    with pytest.raises(ValueError, match="given 1 elements, but returned 2"):
        read(R.map(lambda xs: [*xs, 0], batch_size=4))


@pytest.mark.parametrize("function", [lambda xs: (xs, xs), lambda xs: {"input_ids": xs}, lambda xs: 0])
def test_a_function_that_gives_no_list_is_an_error_that_is_never_ignored(function):
    with pytest.raises(ValueError, match="must return a list"):
        read(R.map(function, batch_size=2).ignore_errors())
