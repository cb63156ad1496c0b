"""The chat fine-tune, with a real tokenizer from the hub."""

import os
import runpy
import sys

import pytest

from ckptds.testing import drill
from tests.helpers import ROOT

transformers = pytest.importorskip("transformers")

PROGRAM = ROOT / "examples/chat_finetune.py"


@pytest.fixture(scope="module")
def example():
    names = runpy.run_path(str(PROGRAM))
    try:
        return names | {"tokenizer": transformers.AutoTokenizer.from_pretrained(names["TOKENIZER"])}
    except OSError:
        pytest.skip("the hub cannot be reached")


def test_the_loss_is_on_what_the_assistant_says(example):
    labels = example["tokenize"](example["tokenizer"], example["made_up_chat"](34))["labels"]
    said = example["tokenizer"].decode([label for label in labels if label != -100])
    assert said == "It is 7.<|im_end|>\nThat makes 8.<|im_end|>\n"


def test_a_killed_run_ends_with_the_same_weights(example):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    strict = "import runpy, sys, warnings, ckptds; warnings.simplefilter('error', ckptds.CheckpointWarning); "
    strict += "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", strict, PROGRAM, "--steps", "16", "--output", "{dir}"]
    report = drill(command, compare=["{dir}/checkpoint-16/model.safetensors"], kills=2, env=environment)
    assert "batches" in report.verdict
