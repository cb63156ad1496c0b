"""Faults that the adapting fuzzer has found."""

import pytest

from ckptds import CheckpointWarning, DataError, Dataset
from tests.helpers import read, restored, state_at


@pytest.mark.parametrize("steps", range(5))
def test_a_take_that_was_cut_below_its_position_can_be_made_longer_again(steps):
    def pipeline(count):
        return Dataset.range(24).take(count).batch(4).unbatch()

    cut = restored(pipeline(4), state_at(pipeline(16), 5), adapt=True)
    seen = read(cut, steps)
    assert seen + read(restored(pipeline(-1), cut.save_state(), adapt=True)) == list(range(5, 24))


def test_a_repeat_that_was_cut_below_its_pass_can_be_made_longer_again():
    def pipeline(count):
        return Dataset.range(6).repeat(count).batch(4).unbatch()

    cut = restored(pipeline(1), state_at(pipeline(3), 9), adapt=True)
    assert read(restored(pipeline(3), cut.save_state(), adapt=True)) == [3, 4, 5, *range(6)]


def test_a_take_can_be_cut_while_a_buffer_drains_after_its_input_has_ended():
    def pipeline(count):
        return Dataset.range(9).filter(lambda x: x < 6).take(count).shuffle(10)

    assert read(restored(pipeline(2), state_at(pipeline(-1), 1), adapt=True)) == read(pipeline(-1))[1:]


@pytest.mark.parametrize("own", [lambda make: Dataset.partitioned(make, 1), Dataset.by_epoch])
def test_a_longer_count_inside_a_dataset_that_has_ended_warns_that_it_waits(own):
    def pipeline(count):
        return own(lambda _: Dataset.range(9).take(count).batch(2)).concatenate(Dataset.range(9).batch(2))

    with pytest.warns(CheckpointWarning, match="next epoch"):
        restored(pipeline(6), state_at(pipeline(2), 2), adapt=True)


@pytest.mark.parametrize(("old", "new"), [(4, 2), (2, 4)])
def test_the_pass_in_which_a_size_changes_is_not_held_to_an_asserted_length(old, new):
    def pipeline(size, length=None, passes=2):
        return (
            Dataset.range(20).filter(lambda _: True).batch(size).assert_cardinality(length or 20 // size).repeat(passes)
        )

    blob = restored(pipeline(new), state_at(pipeline(old), 4), adapt=True).save_state()
    blob = restored(pipeline(new, passes=3), blob, adapt=True).save_state()
    rest = read(restored(pipeline(new, passes=3), blob))
    assert [x for batch in rest for x in batch] == [*range(4 * old, 20), *range(20), *range(20)]
    with pytest.raises(DataError, match="should have 7"):
        read(restored(pipeline(new, length=7, passes=3), blob))


def test_a_count_that_renumbers_the_epochs_warns_and_replays_the_old_ones():
    def pipeline(count):
        return Dataset.by_epoch(lambda epoch: Dataset.range(10 * epoch, 10 * epoch + 3)).repeat(count).shuffle(2)

    it = pipeline(3).iterator(epoch=1)
    seen = read(it, 4)
    with pytest.warns(CheckpointWarning, match="by_epoch numbers"):
        seen += read(restored(pipeline(4), it.save_state(), adapt=True))
    assert sorted(seen) == [10 * epoch + x for epoch in (3, 4, 6, 7) for x in range(3)]
