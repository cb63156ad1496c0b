"""examples/pretrain.py under the real torchrun, with GPT-2's tokenizer from the hub."""

import hashlib
import json
import runpy
import sys

import numpy as np
import pytest

from ckptds.testing import drill
from tests.examples.launching import AFRESH, command, torchrun
from tests.helpers import ROOT

pytest.importorskip("torch")
pytest.importorskip("tokenizers")

SCRIPT = ROOT / "examples/pretrain.py"


@pytest.fixture(scope="module")
def example():
    names = runpy.run_path(str(SCRIPT))
    try:
        names["tokenizer"]()
    except OSError:
        pytest.skip("the hub cannot be reached")
    return names


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    runpy.run_path(str(ROOT / "examples/sample_corpora.py"))["write"](folder, modules=30)
    return folder


def batches(example, *words):
    args = example["parse_arguments"]([*map(str, words), "--workers", "0"])
    return list(example["make_dataset"](args).take(args.steps))


def test_killed_on_two_ranks_it_ends_on_one_with_the_batches_of_an_unbroken_run(example, corpora, tmp_path):
    options = [corpora, "--steps", 40, "--save-every", 5, "--length", 32, "--width", 8]
    start, on_two = torchrun(tmp_path, 2, SCRIPT, *options, kill_after=12)
    resumed, on_one = torchrun(tmp_path, 1, SCRIPT, *options)

    assert start == 0 and 10 <= resumed <= on_two[-1][0] < 32  # So the annealing begins after the resume.
    unbroken = batches(example, *options, "--out", tmp_path / "unbroken")
    expected = [hashlib.sha256(batch["inputs"].tobytes()).hexdigest()[:16] for batch in unbroken]
    assert len(set(expected)) == 40
    assert [digest for _, digest, _ in on_two[:resumed] + on_one] == expected
    assert on_one[0][2] < on_two[0][2]  # The model went on too.


def test_the_shares_of_tokens_are_those_of_the_recipe(example, tmp_path):
    words = {"code": 200, "manual": 20, "notes": 2}  # Each corpus repeats its own name, which is one token.
    for name, count in words.items():
        (tmp_path / name).mkdir()
        lines = [json.dumps({"text": f" {name}" * (count + n % 3)}) + "\n" for n in range(40)]
        (tmp_path / name / "0.jsonl").write_text("".join(lines))
    rows = np.stack(
        [batch["inputs"] for batch in batches(example, tmp_path, "--out", tmp_path / "run", "--steps", 200)]
    )

    owners = rows.reshape(-1).copy()
    ends = np.flatnonzero(owners == example["END_OF_TEXT"])
    owners[ends] = owners[ends - 1]
    for phase, weights in zip(np.split(owners, [len(owners) * 4 // 5]), ["WEIGHTS", "ANNEALING"], strict=True):
        shares = {name: np.mean(phase == example["tokenizer"]().encode(f" {name}").ids[0]) for name in words}
        assert shares == pytest.approx(example[weights], abs=0.03)


def test_labels_are_the_next_tokens_and_the_loss_stays_inside_documents(example, corpora, tmp_path):
    for batch in batches(example, corpora, "--out", tmp_path, "--steps", 30):
        assert np.array_equal(batch["labels"][:, :-1], batch["inputs"][:, 1:])
        assert np.array_equal(batch["loss_mask"], batch["inputs"] != example["END_OF_TEXT"])
        assert np.array_equal(batch["positions"][:, 1:] == 0, ~batch["loss_mask"][:, :-1])


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="the drill needs Linux")
def test_it_passes_the_drill_on_two_ranks(example, corpora, tmp_path):
    options = ["--steps", 12, "--save-every", 3, "--length", 16, "--width", 8, "--workers", 0, "--out", "{dir}/run"]
    words, environment = command(tmp_path, 2, SCRIPT, corpora, *options)
    report = drill([*AFRESH, *words], kills=2, compare="{dir}/run", cwd=tmp_path, env=environment)
    assert "all 12 batches on 2 ranks" in report.verdict
