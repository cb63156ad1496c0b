import textwrap

import pytest

from ckptds import testing
from tests.testing import planted


def failure_of(check, *args, **options):
    with pytest.raises(AssertionError) as caught:
        check(*args, **options)
    return str(caught.value)


def history_in(message):
    return textwrap.dedent(message.split("To reproduce:\n")[1])


@pytest.mark.parametrize("sound", planted.SOUND)
def test_sound_iterators_pass(sound):
    testing.run_core_tests(sound)
    testing.fuzz_restore_points(sound, max_examples=25, seed=0)


@pytest.mark.parametrize(("faulty", "check"), planted.FAULTY.items())
def test_the_core_checks_catch_each_fault(faulty, check):
    assert " at break point " in failure_of(testing.run_core_tests, faulty)
    assert failure_of(getattr(testing, check), faulty).startswith(f"{check} failed at break point")


@pytest.mark.parametrize("faulty", planted.FAULTY)
def test_the_fuzzer_catches_each_fault_with_a_few_lines_that_reproduce_it(faulty):
    history = history_in(failure_of(testing.fuzz_restore_points, faulty, max_examples=30, seed=0))
    assert len(history.splitlines()) <= 20
    with pytest.raises((AssertionError, KeyError), match=r"verify_next failed|rng"):
        exec(history, {"ds_fn": faulty})
    sound = planted.SoundLoader if "Loader" in faulty.__name__ else planted.SoundWithReset
    exec(history, {"ds_fn": sound})


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (planted.DropsItsBuffer, "2 elements were lost"),
        (planted.RepeatsAnEpochAtItsEdge, "6 elements were repeated"),
        (planted.ForgetsItsGenerator, "The elements were reordered"),
        (planted.ChangesTheTypeOfWhatItHolds, "the type is float, not int"),
        (planted.SavesItsLiveBuffer, "shares memory with the running iterator"),
        (planted.UsesTheCallersBuffer, "a restore changed it"),
    ],
)
def test_a_failure_says_what_happened(faulty, words):
    assert words in failure_of(testing.run_core_tests, faulty)


def test_the_fuzzer_tries_every_break_of_a_short_stream():
    class WrongOnce(planted.Sound):
        size = 120

        def order(self):
            return range(self.size)

        def state_dict(self):
            return super().state_dict() | ({"buffer": []} if (self.epoch, self.index) == (1, 57) else {})

    assert "break point 175" in failure_of(testing.fuzz_restore_points, WrongOnce, max_examples=1, seed=0)


def test_random_histories_find_what_no_fixed_one_does():
    class WrongAfterManySaves(planted.Sound):
        saves = 0

        def __next__(self):
            self.saves = 0
            return super().__next__()

        def state_dict(self):
            self.saves += 1
            return super().state_dict() | ({"at": (2, 0)} if self.saves >= 3 else {})

    testing.run_core_tests(WrongAfterManySaves)
    message = failure_of(testing.fuzz_restore_points, WrongAfterManySaves, seed=1)
    assert message.startswith("fuzz_restore_points(seed=1) failed")
    assert history_in(message).count("state_dict()") == 3
