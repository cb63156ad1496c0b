import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ckptds
from ckptds import CheckpointStore, Dataset
from tests.cli.blobs import state
from tests.codec.forging import forge
from tests.codec.samples import EVERYTHING

CONTROLS = "\x00\x07\n\r\x1b\x7f\x85\x9b\u061c\u200f\u2028\u202e\u2066\ud800"
TEXT = "naïve 数据 می\u200cشوم 👩\u200d💻"


def command(*arguments, env=None, **options):
    env = os.environ | {"PYTHONPATH": str(Path(ckptds.__file__).parents[1])} | (env or {})
    return subprocess.run([sys.executable, "-m", "ckptds", *arguments], env=env, stderr=subprocess.PIPE, **options)


def test_a_state_is_shown_as_a_tree_with_files_and_offsets(run):
    Path("one.txt").write_text("a\n")
    Path("two.txt").write_text("bc\nd\n")
    sources = {"text": ckptds.read_lines("*.txt").repeat(), "unused": Dataset.range(3).map(str)}
    blob = state(Dataset.sample_from_datasets(sources, {"text": 1, "unused": 0}).batch(1000), 2)
    reader = ckptds.describe_state(blob)["pipeline"]["inputs"][0]["inputs"][0]["inputs"][0]["arguments"]
    assert run("inspect", blob) == (
        0,
        f"""\
a: iterator state, {len(blob)} bytes, format 2
  position  2
  epoch     0

Pipeline, last stage first:
  6 batch(batch_size=1000)
    @ rows 2,000
  5 sample_from_datasets(weights={{text: 1.0, unused: 0.0}}, seed=0)
    @ draws 2,000
    ├─ input 'text'
    │  2 repeat(count=-1)
    │    @ passes 667
    │  1 read_lines(encoding='utf-8', files=2, file='one.txt', names='{reader["names"]}', bytes=7, \
content='{reader["content"]}')
    │    @ epoch 666, file 2 of 2 'two.txt', offset 3, line 1
    └─ input 'unused'
       4 map(str)
         @ not started
       3 range(start=0, step=1, stop=3)

  source  elements   share  epochs
  text       2,000  100.0%  666.93
  unused         0    0.0%    0.00
""",
        "",
    )


def test_json_holds_the_description_and_every_part(run):
    blob = state(Dataset.partitioned(lambda number: Dataset.counter(number).batch(1), 30), 2)
    assert "... and 26 more" in run("inspect", blob).out
    found = json.loads(run("inspect", "--json", blob).out)
    assert found == ckptds.describe_state(blob) | {"path": "a", "bytes": len(blob)}


def test_a_checkpoint_shows_its_step_and_arrays(run):
    extra = {"model": [np.full((2, 3), 0.1, "f4"), np.arange(9)], "rate": 0.5}
    path = CheckpointStore("run").save(4000, iter(Dataset.range(3)), extra)
    lines = [" ".join(line.split()) for line in run("inspect", path).out.splitlines()]
    assert "step 4,000" in lines
    assert lines[-4:] == [
        "Values (2 arrays, 96 bytes):",
        "extra['model'][0] float32[2, 3] 0.1, 0.1, 0.1, 0.1, 0.1, 0.1",
        "extra['model'][1] int64[9] 0, 1, 2, 3, 4, 5, ...",
        "extra['rate'] float 0.5",
    ]
    found = json.loads(run("inspect", path, "--json").out)
    assert (found["step"], found["values"][0]["shape"], found["values"][2]["value"]) == (4000, [2, 3], 0.5)


def test_a_folder_shows_the_checkpoint_that_a_restore_would_load(run):
    store = CheckpointStore("run")
    oldest, middle, newest = (store.save(step, iter(Dataset.range(3))) for step in (1, 2, 3))
    newest.write_bytes(newest.read_bytes()[:-1])
    done = run("inspect", "run")
    assert done.out.startswith(f"run/{middle.name}: checkpoint")
    assert f"{newest.name} is newer, but the blob is damaged" in done.out
    assert done.out.endswith(f"  {oldest.name}\n")
    oldest.unlink(), middle.unlink()
    done = run("inspect", "run")
    assert (done.status, "every checkpoint is damaged" in done.err) == (2, True)


def test_datasets_tensors_and_record_files_are_recognised(run):
    dataset = Dataset.from_tensor_slices(np.eye(3, dtype="u1")).prefetch(2)
    dataset.save("saved")
    list(dataset.map(np.sum).cache("cache"))
    for argument, expected in [
        (ckptds.wrap_dataset(dataset), ["wrapped dataset", "- prefetch(buffer_size=2)", "uint8[3, 3]"]),
        (ckptds.serialize_tensor(np.array(["x", "y"])), [": tensor", "<U1[2]  'x', 'y'"]),
        (state(dataset, standalone=True), ["standalone"]),
        ("saved", ["saved dataset", "elements  3", "uint8[3]"]),
        ("cache", ["cache file", "elements  3", "2 map(sum)"]),
    ]:
        out = run("inspect", argument).out
        assert [text for text in expected if text not in out] == []


def test_any_value_of_the_codec_can_be_shown_and_equals_itself(run):
    blob = ckptds.codec.encode(dict(enumerate(EVERYTHING)))
    assert len(json.loads(run("inspect", "--json", blob).out)["values"]) >= len(EVERYTHING)
    assert (run("inspect", blob).status, run("diff", blob, blob).status) == (0, 0)


def test_control_characters_are_escaped_and_other_text_is_not(run):
    def function(element):
        return element

    function.__name__ = name = CONTROLS[:-1] + TEXT
    dataset = Dataset.sample_from_datasets({name: Dataset.from_sequence([1], identity=CONTROLS + TEXT).map(function)})
    path = CheckpointStore("run").save(1, iter(dataset), {CONTROLS + TEXT: CONTROLS + TEXT}).rename(f"\x1b\n{TEXT}")
    other = CheckpointStore("run").save(1, iter(Dataset.range(1)))
    for arguments in (["inspect", path], ["diff", path, other], ["inspect", f"{path}?"]):
        for flags in ([], ["--json"]):
            done = run(*arguments, *flags)
            written = done.out + done.err
            assert set(written) & set(CONTROLS) == {"\n"}
            assert TEXT in written
            assert not any(line.startswith(TEXT) for line in written.splitlines())
    assert r"'\x00\x07\n\r\x1b\x7f\x85\x9b\u061c\u200f\u2028\u202e\u2066\ud800" in run("inspect", path).out
    assert json.loads(run("inspect", path, "--json").out)["values"][0]["value"] == CONTROLS + TEXT


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"\x1b[2J\nhello", "not a ckptds blob"),
        (state(Dataset.range(3))[:-1], "damaged or cut short"),
        (forge("state", b"\x01", version=3), "upgrade"),
        (forge("state", b"\x01"), "malformed"),
        (forge("records", b"\xc0"), "cut short"),
        ("missing", "No such file"),
        (".", "no checkpoint files"),
    ],
)
def test_a_bad_file_gets_one_line(run, content, reason):
    done = run("inspect", content)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert done.err.startswith(f"ckptds: {'a' if isinstance(content, bytes) else content}: ")
    assert reason in done.err


def test_a_named_pipe_is_refused_without_waiting_for_a_writer(run):
    os.mkfifo("pipe")
    assert "pipe or a device" in run("inspect", "pipe").err


@pytest.mark.parametrize(("start", "size"), [(b"PK\x03\x04", 2**36), (state(Dataset.range(3)), 2**26)])
def test_a_huge_bad_file_is_not_held_in_memory(run, start, size):
    Path("huge").write_bytes(start)
    os.truncate("huge", size)
    tracemalloc.start()
    try:
        assert run("inspect", "huge").status == 2
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
        os.unlink("huge")


def test_a_closed_pipe_is_quiet():
    Path("a").write_bytes(state(Dataset.range(3)))
    reader, writer = os.pipe()
    os.close(reader)
    done = command("inspect", "a", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_terminal_that_lacks_a_character_gets_its_escape():
    Path("a").write_bytes(state(Dataset.from_sequence([1], identity="é数")))
    done = command("inspect", "a", stdout=subprocess.PIPE, env={"PYTHONIOENCODING": "latin-1"})
    assert (done.returncode, b"identity='\xe9\\u6570'" in done.stdout) == (0, True)
