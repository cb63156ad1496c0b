"""Verdicts on timelines that are written out: cases that would be slow or a matter of luck as real programs."""

from pathlib import Path

import pytest

from ckptds.testing.drilling.blaming import Trial, find_fault, has_resumed
from ckptds.testing.drilling.events import Call, Run, Write
from ckptds.testing.drilling.planning import clock_of


def call(kind, position=0, rank=0, pipeline="train", digest=None):
    return Call(kind, pipeline, pipeline, rank, 0, position, digest or f"{rank} {position}", 0, 0)


def steps(first, last, ranks=(0,), period=100):
    """Steps with a save after every third. The data repeats with this period."""
    events = [call("restore", rank=rank) for rank in ranks if first > 1]
    for step in range(first, last + 1):
        events += [call("batch", (step - 1) % period + 1, rank) for rank in ranks]
        if step % 3 == 0:
            events += [*(call("save", rank=rank) for rank in ranks), Write("rename", "checkpoint", 0)]
    return events


def verdict(unbroken, *broken):
    one, other = (Trial([Run(Path(), events) for events in runs], {}) for runs in ([unbroken], broken))
    clock = clock_of(one.runs[0])
    return str(find_fault(one, other, clock) or ("passed" if has_resumed(one, other, clock) else "not judged"))


def test_a_wrong_batch_on_one_rank_is_named():
    last = [e._replace(digest="x") if e == call("batch", 8, 1) else e for e in steps(7, 12, (0, 1))]
    found = verdict(steps(1, 12, (0, 1)), steps(1, 4, (0, 1)), steps(4, 7, (0, 1)), last)
    assert found.startswith("the data of rank 1 differs from step 8, after the second restart: the position is right")


def test_skipped_batches_are_a_fault():
    found = verdict(steps(1, 12), steps(1, 4), steps(7, 12))
    assert found == "the data differs from step 4, after the first restart: there comes the batch of step 7."


def test_data_that_repeats_exactly_is_no_fault():
    assert verdict(steps(1, 12, period=2), steps(1, 9, period=2), steps(7, 12, period=2)) == "passed"


def test_a_trainer_may_read_ahead_and_go_back():
    unbroken = steps(1, 7) + steps(7, 12)
    assert verdict(unbroken, steps(1, 4), steps(4, 7) + steps(7, 12)) == "passed"
    assert verdict(unbroken, steps(1, 7) + steps(7, 10), steps(10, 12)) == "passed"
    assert verdict(steps(1, 12), steps(1, 4), steps(4, 7) + steps(7, 12)) == "passed"


def test_a_save_in_the_background_may_be_lost():
    assert verdict(steps(1, 12), steps(1, 7), steps(4, 12)) == "passed"


def test_a_restart_that_has_nothing_left_to_do_proves_nothing():
    assert verdict(steps(1, 12), steps(1, 12), [call("restore")]) == "not judged"


@pytest.mark.parametrize(("digest", "words"), [("a", "passed"), ("b", "such as validation, differs after the first")])
def test_validation_may_come_more_often_but_not_differ(digest, words):
    one, other = (call("batch", 1, pipeline="validation", digest=each) for each in ("a", digest))
    assert words in verdict([one, *steps(1, 12)], [one, *steps(1, 4)], [other, *steps(4, 12)])
