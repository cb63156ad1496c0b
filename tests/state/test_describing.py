import builtins
import datetime
import json
import os
from unittest import mock

import numpy as np
import pytest

import ckptds
from ckptds import CorruptBlobError, Dataset, MismatchError, describe_state
from ckptds.storage import stored as storage
from tests.state import hostile
from tests.state.pipelines import inner, part, pipelines, same, states, wrapped


def after(dataset, count, **options):
    with dataset.iterator(**options) as iterator:
        iterator.advance(count)
        return describe_state(iterator.save_state())


def stages(stage):
    return [*(each for source in stage["inputs"] for each in stages(source)), stage]


def test_a_state_is_described_in_full():
    blank = {"key": None, "functions": {}, "status": "running", "epoch": None, "progress": {}, "inner": []}
    source = blank | {"number": 1, "op": "range", "epoch": 2, "progress": {"index": 1}, "inputs": []}
    source["arguments"] = {"start": 0, "stop": 4, "step": 1, "dtype": None}
    repeat = blank | {"number": 2, "op": "repeat", "arguments": {"count": -1}, "progress": {"passes": 3}}
    last = blank | {"number": 3, "op": "map", "arguments": {}, "functions": {"map_func": "same"}}
    assert after(Dataset.range(4).repeat().prefetch(1).map(same, 2), 9, epoch=5) == {
        "kind": "state",
        "format_version": 2,
        "position": 9,
        "epoch": 5,
        "standalone": False,
        "sources": [],
        "pipeline": last | {"inputs": [repeat | {"inputs": [source]}]},
    }


def test_every_state_of_every_operator_survives_json(tmp_path):
    datasets = pipelines(tmp_path)
    for dataset in datasets.values():
        for position, blob in enumerate(states(dataset, most=30)[:-1]):
            found = describe_state(blob)
            assert json.loads(json.dumps(found, allow_nan=False)) == found
            assert found["position"] == position
    for name, blob in wrapped(datasets).items():
        found = json.loads(json.dumps(describe_state(blob), allow_nan=False))
        numbered = [(each["number"], each["op"]) for each in stages(found["pipeline"]) if each["number"]]
        assert numbered == [(each["number"], each["op"]) for each in stages(after(datasets[name], 0)["pipeline"])]


def test_a_stage_has_the_number_that_an_error_gives_it():
    def build(seed):
        return Dataset.zip((Dataset.range(3).prefetch(1), Dataset.range(3).shuffle(seed=seed))).batch(2)

    blob = iter(build(1)).save_state()
    [number] = [each["number"] for each in stages(describe_state(blob)["pipeline"]) if each["op"] == "shuffle"]
    with pytest.raises(MismatchError, match=f"stage {number} shuffle"):
        iter(build(2)).restore_state(blob)


def test_statuses_tell_which_input_is_being_read():
    dataset = Dataset.range(2).concatenate(Dataset.range(3).shuffle()).concatenate(Dataset.range(1))
    found = [(each["key"], each["status"]) for each in stages(after(dataset, 3)["pipeline"])]
    assert found == [(0, "finished"), (None, "indexed"), (1, "running"), (2, "waiting"), (None, "running")]
    cached = after(Dataset.range(3).take(2).cache().repeat(), 3)["pipeline"]
    found = [(each["status"], each["epoch"]) for each in stages(cached)]
    assert found == [("cached", None), ("cached", None), ("running", 1), ("running", None)]


def test_a_reader_shows_its_file_and_offset_after_the_files_are_gone(tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    (tmp_path / "b.txt").write_text("two\nthree\nfour\n")
    blob = states(ckptds.read_lines(tmp_path / "*.txt"))[3]
    for path in tmp_path.iterdir():
        path.unlink()
    progress = describe_state(blob)["pipeline"]["progress"]
    assert progress == {"file": 1, "name": "b.txt", "offset": len("two\nthree\n"), "line": 2}


def test_open_inner_datasets_and_parts_are_described():
    found = after(Dataset.range(2, 5).interleave(inner, 2), 2)["pipeline"]["inner"]
    assert [(each["index"], each["pipeline"]["inputs"][0]["arguments"]["stop"]) for each in found] == [(0, 2), (1, 3)]
    found = after(Dataset.partitioned(part, 4).distribute(2, 1), 3)["pipeline"]["inner"]
    assert [(each["index"], each["pipeline"]["progress"]) for each in found] == [(2, {"rows": 6}), (3, {"rows": 6})]


def test_thousands_of_parts_may_share_one_pipeline():
    blob = hostile.shared_by_parts(4096, [hostile.RANGE, *[hostile.MAP] * 9])
    assert len(describe_state(blob)["pipeline"]["inner"]) == 4096


def test_arguments_that_json_lacks_become_text():
    identity = {1: (b"a", float("nan")), "n": np.int8(3), "day": datetime.date(2020, 1, 2), "big": 2**5000}
    found = after(Dataset.from_sequence([1], identity=identity | {"array": np.zeros((2, 3), "f4")}), 0)
    assert found["pipeline"]["arguments"]["identity"] == {
        "1": ["b'a'", "nan"],
        "n": 3,
        "day": "datetime.date(2020, 1, 2)",
        "big": "<an int of 5001 bits>",
        "array": "float32[2, 3]",
    }


def test_a_standalone_state_says_so_and_any_bytes_like_will_do():
    blob = iter(Dataset.range(3)).save_state(standalone=True)
    assert describe_state(np.frombuffer(blob, np.uint8))["standalone"] is True


def test_a_wrapped_dataset_shows_its_data_in_outline():
    found = describe_state(ckptds.wrap_dataset(Dataset.from_tensor_slices({"x": np.zeros((5000, 3))}).map(same, 2)))
    assert (found["kind"], found["position"], found["epoch"]) == ("dataset", None, None)
    source, last = stages(found["pipeline"])
    assert source["arguments"]["tensors"] == "{'x': float64[5000, 3]}"
    assert (last["functions"], last["arguments"]["num_parallel_calls"]) == ({"map_func": "same"}, 2)


def test_describing_a_wrapped_dataset_touches_none_of_its_files_and_hides_passwords():
    paths = {"found": ["data/a", "memory://user:secret@bucket/b"]}
    shuffle = ["full_shuffle", {"seed": 0, "reshuffle_each_iteration": True}, {}, [None]]  # It would need the length.
    blob = hostile.wrapped(["load", {"paths": paths}, {}, []], shuffle)
    forbidden = mock.Mock(side_effect=AssertionError)
    with (
        mock.patch.multiple(os, open=forbidden, stat=forbidden, scandir=forbidden),
        mock.patch.object(builtins, "open", forbidden),
        mock.patch.object(storage.Stored, "__init__", forbidden),
    ):
        found = describe_state(blob)
    assert found["pipeline"]["inputs"][0]["arguments"]["paths"] == ["data/a", "memory://bucket/b"]


def test_another_kind_of_blob_is_refused_with_what_opens_it():
    with pytest.raises(CorruptBlobError, match="parse_tensor"):
        describe_state(ckptds.serialize_tensor([1]))
