import itertools
import random
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import ckptds
from ckptds import Dataset, testing
from tests.testing import planted
from tests.testing.test_planted import failure_of, history_in

SIMPLE = sorted(
    set(testing.__all__)
    - {f"verify_{name}" for name in ("different_dataset", "run_with_breaks", "error_on_save", "next")}
    - {"run_core_tests", "fuzz_restore_points", "drill", "DrillReport"}
)


def components(multiplier):
    parts = np.arange(8), np.array([[1, 2, 3]]) * np.arange(8)[:, None], multiplier * np.arange(8)
    return Dataset.from_tensor_slices(parts).batch(2).unbatch()


def python(code, *flags):
    return subprocess.run([sys.executable, *flags, "-c", code], capture_output=True, text=True)


def test_the_defining_case():
    testing.run_core_tests(lambda: components(15.0), lambda: components(20.0), 8)


@pytest.mark.parametrize("name", SIMPLE)
def test_each_check_runs_alone_on_a_finite_and_an_endless_dataset(name):
    getattr(testing, name)(lambda: components(15))
    getattr(testing, name)(lambda: Dataset.range(5).shuffle().repeat(), 12)
    assert "not deterministic" in failure_of(getattr(testing, name), lambda: Dataset.range(5).map(noisy))


def noisy(x):
    return random.random()


@pytest.mark.parametrize(
    "ds_fn",
    [
        lambda: Dataset.range(0),
        lambda: Dataset.from_sequence([None, float("nan"), np.array([np.nan, 1])]),
        lambda: Dataset.zip(Dataset.range(5), Dataset.range(5, 10)).window(2, 1),
        lambda: Dataset.range(6).shuffle().iterator(epoch=2),
        lambda: ckptds.Loader(Dataset.range(6).shuffle().batch(2)),
        lambda: Dataset.range(8).batch(4).distribute(2, 1),
    ],
)
def test_passes_without_a_warning_or_a_thread_left(ds_fn):
    before = set(threading.enumerate())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        testing.run_core_tests(ds_fn)
    assert set(threading.enumerate()) <= before


def test_closes_every_iterator_that_it_makes_also_when_a_check_fails():
    open_ones = set()

    class Tracked(planted.UsesTheCallersBuffer):
        def __init__(self):
            super().__init__()
            open_ones.add(self)

        def close(self):
            open_ones.discard(self)

    failure_of(testing.run_core_tests, Tracked)
    failure_of(testing.fuzz_restore_points, Tracked, max_examples=10, seed=0)
    assert not open_ones


def test_keeps_copies_of_elements_from_an_iterator_that_refills_one_buffer():
    class Refilling(planted.DropsItsBufferWhileDraining):
        out = np.zeros(1)

        def __next__(self):
            self.out[0] = super().__next__()
            return self.out

        def state_dict(self):
            return planted.Sound.state_dict(self) | {"buffer": self.buffer[::-1]}

    assert "reordered" in failure_of(testing.verify_every_break, Refilling)


def test_num_outputs_is_how_far_to_look():
    testing.verify_every_break(planted.DropsItsBufferWhileDraining, 5)
    assert "lost" in failure_of(testing.verify_every_break, planted.DropsItsBufferWhileDraining, 1000)


@pytest.mark.parametrize(
    "ds_fn",
    [
        lambda: Dataset.range(3).repeat().filter(bool),
        lambda: Dataset.from_generator(itertools.count),
        lambda: Dataset.counter().iterator(),
        lambda: Dataset.range(10**9),
    ],
)
def test_an_endless_or_huge_stream_needs_num_outputs(ds_fn):
    with pytest.raises(ValueError, match="Pass num_outputs"):
        testing.run_core_tests(ds_fn)
    testing.verify_every_break(ds_fn, 5)


def test_bad_arguments_say_what_to_pass():
    sound = planted.Sound()
    for error, words, arguments in [
        (TypeError, "Pass lambda", [Dataset.range(3)]),
        (TypeError, "state_dict/load_state_dict", [lambda: [1, 2]]),
        (ValueError, "a new iterator or loader at each call", [lambda: sound]),
        (ValueError, "num_outputs", [planted.Sound, None, -1]),
    ]:
        with pytest.raises(error, match=words):
            testing.run_core_tests(*arguments)
    with pytest.raises(ValueError, match="at most 12"):
        testing.verify_run_with_breaks(planted.Sound, [13])


def with_a_map_that_counts(source):
    counter = itertools.count()
    return source.map(abs).prefetch(1).map(lambda x: x + next(counter)).batch(2).map(np.sum)


@pytest.mark.parametrize(
    "source", [Dataset.range(12).shuffle(), Dataset.counter().take_while(lambda x: x < 12)], ids=["finite", "endless"]
)
def test_a_failure_names_the_check_the_break_the_element_and_the_first_stage_at_fault(source):
    def ds_fn():
        return with_a_map_that_counts(source)

    message = failure_of(testing.run_core_tests, ds_fn)
    assert message.startswith("verify_every_break failed at break point 1: element 1 differs: expected numpy.int64(")
    assert "The first stage at fault is stage 4 map" in message
    with pytest.raises(AssertionError, match="position 1"):
        exec(history_in(message), {"ds_fn": ds_fn})


def test_a_pipeline_that_is_not_deterministic_is_reported_as_that():
    message = failure_of(testing.fuzz_restore_points, lambda: Dataset.range(6).map(noisy).batch(2))
    assert all(words in message for words in ("not deterministic", "random_map", "stage 2 map"))


def test_a_warning_on_restoring_the_same_pipeline_is_a_failure():
    builds = itertools.count()

    def ds_fn():
        build = next(builds)
        return Dataset.range(3).map(lambda x: x + 0 * build)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert "warned, though the pipeline is the same" in failure_of(testing.run_core_tests, ds_fn)


def test_datasets_that_differ_only_in_a_function_warn_and_pass():
    testing.verify_different_dataset(lambda: Dataset.range(4).map(str), lambda: Dataset.range(4).map(float))


def test_datasets_that_do_not_differ_fail():
    assert "do not differ" in failure_of(testing.run_core_tests, lambda: components(15), lambda: components(15))


def test_a_state_taken_in_silence_fails_until_the_source_has_an_identity():
    class Table:
        def __init__(self, scale):
            self.scale = scale

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.scale * index

    def of(scale, identity=None):
        return lambda: Dataset.from_sequence(Table(scale), identity=identity)

    assert "in silence" in failure_of(testing.run_core_tests, of(1), of(2))
    testing.run_core_tests(of(1, "one"), of(2, "two"))


def test_a_foreign_iterator_must_refuse_or_adopt_a_state_with_another_parameter():
    class Adopting(planted.Sound):
        def state_dict(self):
            return super().state_dict() | {"seed": self.seed}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.seed = state["seed"]

    class Refusing(Adopting):
        def load_state_dict(self, state):
            if state["seed"] != self.seed:
                raise ValueError("another seed")
            super().load_state_dict(state)

    for kind in Adopting, Refusing:
        testing.verify_different_dataset(kind, lambda kind=kind: kind(seed=1))
    assert "in silence" in failure_of(testing.verify_different_dataset, planted.Sound, lambda: planted.Sound(1))


def test_states_travel_through_the_format_asked_for():
    testing.run_core_tests(planted.Sound, via="codec")
    assert "came back changed from json" in failure_of(testing.run_core_tests, planted.Sound, via="json")


def test_a_new_process_has_another_hash_seed():
    class InSetOrder(planted.Sound):
        def order(self):
            return [int(name) for name in {str(number) for number in range(self.size)}]

    InSetOrder.size = 12
    testing.run_core_tests(InSetOrder, via="codec")
    assert "PYTHONHASHSEED" in failure_of(testing.run_core_tests, InSetOrder, new_process=True)


def test_verify_run_with_breaks_breaks_only_where_it_is_told():
    testing.verify_run_with_breaks(planted.DropsItsBufferWhileDraining, [0, 2, 2, 7])
    assert "break point 11" in failure_of(testing.verify_run_with_breaks, planted.DropsItsBufferWhileDraining, [2, 11])


def test_verify_error_on_save_wants_that_error():
    def ds_fn():
        return Dataset.range(4).scan(None, lambda state, x: (object(), x))

    testing.verify_error_on_save(ds_fn, 4, ckptds.NotSerializableError)
    assert "not KeyError" in failure_of(testing.verify_error_on_save, ds_fn, 4, KeyError)
    assert "did not raise" in failure_of(testing.verify_error_on_save, ds_fn, 4, TypeError, break_point=0)


def test_the_core_checks_need_no_hypothesis_no_pytest_and_no_assert_statements():
    code = """
import itertools, sys
sys.modules["hypothesis"] = sys.modules["pytest"] = None
import ckptds.testing as testing
from ckptds import Dataset
testing.run_core_tests(lambda: Dataset.range(3), lambda: Dataset.range(4))
def counting():
    counter = itertools.count()
    return Dataset.range(3).map(lambda x: next(counter))
for call in testing.run_core_tests, testing.fuzz_restore_points, lambda _: testing.strategies:
    try:
        call(counting)
    except Exception as error:
        print(type(error).__name__, "ckptds[testing]" in str(error))
"""
    assert python(code, "-O").stdout.splitlines() == ["AssertionError False", "ImportError True", "ImportError True"]


def test_strategies_are_there_by_import_and_by_attribute():
    code = "import ckptds.testing as t; a = t.strategies; from ckptds.testing import strategies; print(a is strategies)"
    assert python(code).stdout == "True\n"
