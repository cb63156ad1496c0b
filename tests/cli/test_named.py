"""Checkpoints of named objects, and those of other libraries."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import ckptds
from ckptds import CheckpointStore, Dataset


def data(position, batch_size=2):
    it = iter(Dataset.range(40).batch(batch_size))
    it.advance(position)
    return it


def test_inspect_shows_each_object_by_name(run):
    objects = {"train": data(3), "valid": ckptds.Loader(Dataset.range(5)), "params": {"w": np.ones(2)}}
    path = CheckpointStore("run").save(7, objects | {"random": ckptds.GlobalRandom()}, "note")
    lines = [" ".join(line.split()) for line in run("inspect", "run").out.splitlines()]
    assert {
        "objects train (DatasetIterator), valid (Loader), params (dict), random (GlobalRandom)",
        "Pipeline of train, at position 3 of epoch 0, last stage first:",
        "Pipeline of valid, at position 0 of epoch 0, last stage first:",
        "params['w'] float64[2] 1, 1",
        "extra str 'note'",
    } <= set(lines)
    found = json.loads(run("inspect", "--json", path).out)
    assert found["states"]["train"] == ckptds.describe_state(data(3).save_state())


def test_diff_compares_by_name(run):
    a = CheckpointStore("a").save(1, {"train": data(3), "valid": data(1), "w": np.ones(2), "old": 1})
    b = CheckpointStore("b").save(1, {"valid": data(2), "train": data(0, 4), "w": np.zeros(2)})
    assert run("diff", a, a)[:2] == (0, "")
    out = run("diff", a, b).out
    expected = ["train: stage 2 batch has batch_size=4", "only with adapt=True", "valid: position: 1 -> 2"]
    expected += ["w: float64[2] 1, 1 -> float64[2] 0, 0", "old: int -> absent"]
    assert [text for text in expected if text not in out] == []


def test_an_only_named_state_compares_with_a_plain_one(run):
    path = CheckpointStore("run").save(1, {"data": data(3)})
    assert "position: 3 -> 4" in run("diff", path, data(4).save_state()).out


def test_a_pickle_is_read_without_being_run(run):
    class Marker:
        def __reduce__(self):
            return open, ("ran", "w")

    blob = pickle.dumps([Marker(), data(3).save_state(), data(4).save_state()])
    out = run("inspect", blob).out
    assert ("state 1, at position 3" in out, "state 2, at position 4" in out) == (True, True)
    assert not Path("ran").exists()
    assert "cut short" in run("inspect", blob[:-20]).err


@pytest.mark.parametrize("named", [True, False])
def test_an_orbax_folder_shows_its_latest_step(named, run):
    ocp = pytest.importorskip("orbax.checkpoint")
    from ckptds.integrations.orbax import IteratorSave

    with ocp.CheckpointManager(Path("run").absolute()) as manager:
        for step in (9, 10):
            item = IteratorSave(data(step))
            model = ocp.args.StandardSave({"w": np.ones(2)})
            manager.save(step, args=ocp.args.Composite(data=item, model=model) if named else item)
    item = "data" if named else "default"
    for path, position in [("run", 10), ("run/9", 9), (f"run/9/{item}", 9)]:
        found = json.loads(run("inspect", "--json", path).out)
        assert (found["kind"], found["states"][item]["position"]) == ("orbax", position)
    assert "position: 9 -> 10" in run("diff", "run/9", "run").out


def test_a_trainers_folder_shows_its_latest_finished_step(run):
    for step in (9, 10, 11):
        Path(f"out/checkpoint-{step}").mkdir(parents=True)
        Path(f"out/checkpoint-{step}/ckptds.state").write_bytes(data(step).save_state())
        if step < 11:
            Path(f"out/checkpoint-{step}/trainer_state.json").write_text("{}")
    assert "position: 9 -> 10" in run("diff", "out/checkpoint-9", "out").out
    assert "not the weights" in run("diff", "out/checkpoint-10", "out").out
