import json
import warnings

import numpy as np
import pytest

import ckptds
from ckptds import CheckpointStore, Dataset, MismatchError
from ckptds.kernel.snapshot import Frozen
from ckptds.state.blob import read_state, write_state
from tests.cli.blobs import state
from tests.golden.pipelines import FOLDER, PIPELINES


def pipeline(seed=7, size=2, function=abs, stop=20):
    dataset = Dataset.range(stop).shuffle(seed=seed).repeat()
    return (dataset.map(function) if function else dataset).batch(size)


def test_equal_files_exit_with_0_and_say_nothing(run):
    assert run("diff", state(pipeline(), 3), state(pipeline().prefetch(2), 3)) == (0, "", "")
    assert json.loads(run("diff", "a", "b", "--json").out)["same"] is True


def test_differences_of_pipeline_and_position_are_listed(run):
    assert run("diff", state(pipeline(), 3), state(pipeline(size=5), 5)) == (
        1,
        """\
A: a
B: b

Pipeline of B:
  stage 5 batch has batch_size=5, but A has batch_size=2 [needs adapt]
A state of A restores into B's pipeline only with adapt=True.

Position, A -> B:
  position: 3 -> 5
  stage 5 batch: rows 6 -> rows 25
  stage 3 repeat: passes 1 -> passes 2
  stage 2 shuffle: epoch 0, index 6 -> epoch 1, index 5
  stage 1 range: read by index, epoch 0 -> read by index, epoch 1
""",
        "",
    )


def outcome_of_restoring(blob, dataset):
    for adapt in (False, True):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                iter(dataset).restore_state(blob, adapt=adapt)
            except MismatchError:
                continue
        return "adapt" if adapt else "warning" if caught else "exact"
    return "refused"


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "exact"),
        ({"function": int}, "warning"),
        ({"function": None}, "adapt"),
        ({"size": 3, "function": int}, "adapt"),
        ({"seed": 8, "size": 3}, "refused"),
        ({"stop": 21}, "refused"),
    ],
)
def test_the_verdict_is_what_a_restore_does(run, changes, verdict):
    blob, other = state(pipeline(), 3), pipeline(**changes)
    assert outcome_of_restoring(blob, other) == verdict
    for second in (state(other), ckptds.wrap_dataset(other.prefetch(1))):
        assert json.loads(run("diff", "--json", blob, second).out)["restore"] == verdict


def test_inner_datasets_are_compared(run):
    first, second = (Dataset.range(2).flat_map(lambda _, stop=stop: Dataset.range(stop)) for stop in (5, 6))
    out = run("diff", state(first, 1), state(second, 2)).out
    assert "in dataset 0 of stage 2 flat_map, stage 1 range has stop=6, but A has stop=5 [refused]" in out
    assert "stage 2 flat_map, inner dataset 0, stage 1 range: index 1 -> index 2" in out


def test_states_that_differ_only_in_a_held_value_differ(run):
    def running_total(numbers):
        return Dataset.from_sequence(numbers, identity="v1").scan(0, lambda total, x: (total + x, x))

    done = run("diff", state(running_total([1, 2]), 1), state(running_total([5, 2]), 1))
    assert (done.status, "what the stages hold" in done.out) == (1, True)


@pytest.mark.parametrize("name", [path.stem for path in sorted(FOLDER.glob("states/*.state"))])
def test_a_state_of_format_1_is_the_same_as_todays_at_its_position(run, name):
    assert run("diff", FOLDER / f"states/{name}.state", state(PIPELINES[name](), 5)) == (0, "", "")


def test_a_held_value_is_compared_with_that_of_format_1(run):
    old = (FOLDER / "states/scan.state").read_bytes()
    saved = read_state(old)
    other = write_state(
        saved._replace(
            snapshot=tuple(Frozen.of("scan", -1) if type(each) is Frozen else each for each in saved.snapshot)
        )
    )
    done = run("diff", old, other)
    assert (done.status, "what the stages hold" in done.out) == (1, True)


def test_one_changed_number_in_a_checkpoint_is_found(run):
    weights, iterator = np.zeros(10**5), iter(pipeline())
    CheckpointStore("one").save(1, iterator, {"w": weights, "same": np.ones(3), "gone": 1})
    weights[54_321] = -0.0
    CheckpointStore("two").save(2, iterator, {"w": weights, "same": np.ones(3)})
    found = json.loads(run("diff", "one", "two", "--json").out)
    assert [each["what"] for each in found["content"]] == ["step", "extra['w']", "extra['gone']"]
    assert all(each["a"] != each["b"] for each in found["content"])


def test_wrapped_datasets_tensors_and_record_files_are_compared_by_content(run):
    def wrapped(numbers):
        return ckptds.wrap_dataset(Dataset.from_tensor_slices(numbers))

    def saved(numbers):
        Dataset.from_sequence(numbers).save(name := f"saved {numbers}")
        return name

    for make in (wrapped, saved, ckptds.serialize_tensor):
        assert [run("diff", make([1, 2]), make(other)).status for other in ([1, 2], [1, 3])] == [0, 1]


def test_trouble_exits_with_2(run):
    for other in ("missing", ckptds.serialize_tensor([1])):
        done = run("diff", state(pipeline()), other)
        assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
