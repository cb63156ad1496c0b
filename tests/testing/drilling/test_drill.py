"""The drill's verdicts on whole programs, right and wrong."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from ckptds._cli import main
from ckptds.testing import drill
from tests.sampling import sampled

TRAINER = Path(__file__).with_name("trainer.py")
MODEL = r"^the data was identical, but weights.npy differs: some state of the model is not restored"
NOT_ATOMIC = r"^the checkpoint is not atomic"


def drilled(traits, **options):
    options = {"kills": 2, "compare": "{dir}/weights.npy", "check": False} | options
    return drill([sys.executable, TRAINER, "{dir}", *traits.split()], **options)


def test_a_right_program_passes_and_leaves_nothing(tmp_path):
    lines = []
    report = drilled("", kills=4, progress=lines.append, check=True)
    assert str(report) == "Passed: after 4 kills, the same as in an unbroken run: all 48 batches, weights.npy."
    assert ["inside a save" in kill for kill in report.kills] == [False, True, False, True]
    assert all(any(kill in line for line in lines) for kill in report.kills)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.thorough
@pytest.mark.parametrize("habits", ["validates inner-iterators to-the-end", "drops-batches"])
def test_harmless_habits_pass(habits):
    assert "all 48 batches" in drilled(habits, check=True).verdict


def test_a_program_that_saves_only_when_signalled_passes_with_that_signal():
    assert len(drilled("saves-on-signal", signal="TERM", check=True).kills) == 2


PLANTED = [
    ("no-generator", 1, MODEL),
    ("no-optimizer", 2, MODEL),
    ("no-scheduler", 1, MODEL),
    ("drops-batches no-generator", 1, MODEL),
    ("no-loader", 1, r"^the data differs from step \d+, after the first restart.*loader or iterator is not rest"),
    ("noisy-map", 1, r"^the data differs from step \d+, after the first restart: the position is right"),
    ("save-first", 1, r"^the data ends at step 49, not 48: .* before the step instead of after"),
    ("save-first to-the-end", 1, r"^the data was identical, .* probably before the step instead of after"),
    ("by-epoch epoch-number", 1, r"^the data differs from step (13|25|37), .*an epoch is counted twice"),
    ("by-epoch", 1, r"^the data ends at step 60, not 48: an epoch of 12 batches is counted twice"),
    ("no-load", 2, r"^the program starts over each time"),
    ("in-place", 2, NOT_ATOMIC + r"(?s:.*)fails after the second restart(?s:.*)EOFError"),
    ("in-place swallows-errors", 2, NOT_ATOMIC + r"(?s:.*)starts over after the second restart"),
    ("two-files", 4, NOT_ATOMIC + r"(?s:.*)weights.npy differs"),
]


@pytest.mark.parametrize(("fault", "kills", "blame"), sampled(PLANTED, 7))
def test_each_planted_fault_is_caught_and_rightly_blamed(fault, kills, blame):
    report = drilled(fault, kills=kills)
    assert report.status == 1, report
    assert re.search(blame, report.verdict), report


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("trait", "reason"),
    [
        ("unseeded-model", "not repeatable even when unbroken: between two such runs, weights.npy differs"),
        ("unseeded-data", "not repeatable even when unbroken: between two such runs, the data differs from batch 1"),
        ("never-saves", "no kill was seen to come after a checkpoint"),
    ],
)
def test_what_cannot_be_judged_has_not_passed(trait, reason):
    report = drilled(trait, kills=1)
    assert report.status == 2 and reason in report.verdict, report


@pytest.mark.thorough
def test_a_failure_names_a_command_that_repeats_it(capsys):
    with pytest.raises(AssertionError) as failure:
        drilled("no-loader", kills=1, seed=5, compare=(), check=True)
    verdict, kill, kept, repeat = str(failure.value).splitlines()
    assert kill.startswith("Kill 1: as it drew its batch")
    assert Path(kept.removeprefix("Files and output: "), "broken", "run-2", "output.txt").exists()
    assert main(shlex.split(repeat.removeprefix("To repeat: ckptds "))) == 1
    printed = capsys.readouterr()
    assert printed.out.splitlines()[:2] == [verdict, kill]
    assert "the unbroken run: started" in printed.err


COUNTER = """
cd "$0"; step=0; sum=0; echo settings > config
if [ -e saved ] && [ "$1" != no-load ]; then read step sum < saved || exit 3; fi
while [ $step -lt 12 ]; do
    step=$((step + 1)); sum=$((sum + step)); echo $step >> log
    if [ "$1" = in-place ]; then echo $step $sum > saved; else echo $step $sum > new; mv new saved; fi
    sleep 0.02
done
echo $sum > result
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("trait", "status", "words"),
    [("", 0, "4 kills"), ("no-load", 1, "starts over"), ("in-place", 1, "not atomic")],
)
def test_a_program_without_ckptds_or_python(trait, status, words):
    report = drill(["sh", "-c", COUNTER, "{dir}", trait], compare="{dir}/res*", check=False)
    assert report.status == status and words in report.verdict, report


RARE_SAVES = """
cd "$0"; step=0; [ -e saved ] && read step < saved
while [ $step -lt 20 ]; do
    step=$((step + 1)); echo $step > metrics
    if [ $step = 17 ]; then echo $step > new; mv new saved; fi
    sleep 0.02
done
"""


def test_a_file_of_metrics_is_not_mistaken_for_a_checkpoint_that_is_never_loaded():
    lines = []
    drill(["sh", "-c", RARE_SAVES, "{dir}"], kills=1, compare="{dir}/metrics", progress=lines.append)
    assert "broken-late" in lines[-1]


PLAIN_TORCH = """
import os, sys, torch
folder = sys.argv[1]
torch.manual_seed(0)
rows = torch.utils.data.TensorDataset(torch.randn(40, 3), torch.randn(40, 1))
model, first = torch.nn.Linear(3, 1), 0
if os.path.exists(f"{folder}/last.pt"):
    saved = torch.load(f"{folder}/last.pt")
    model.load_state_dict(saved["model"])
    first = saved["epoch"]
for epoch in range(first, 3):
    order = torch.Generator().manual_seed(epoch)
    for x, y in torch.utils.data.DataLoader(rows, 4, shuffle=True, generator=order):
        model.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad
        torch.save({"model": model.state_dict(), "epoch": epoch}, f"{folder}/new.pt")
        os.replace(f"{folder}/new.pt", f"{folder}/last.pt")
"""


def test_plain_pytorch_that_resumes_at_the_start_of_its_epoch_is_caught():
    pytest.importorskip("torch")
    report = drill([sys.executable, "-c", PLAIN_TORCH, "{dir}"], kills=1, compare="{dir}/last.pt", check=False)
    assert report.status == 1, report
    assert report.verdict.startswith("last.pt differs (in ['model']['weight'], ['model']['bias']): either the data")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-- true", "must name {dir}"),
        ("", "must name {dir}"),
        ("--kills 0 -- true {dir}", "kills must be"),
        ("--signal STOP -- true {dir}", "such as KILL, TERM or INT"),
        ("--timeout 0 -- true {dir}", "timeout must be"),
        ("--compare weights.npy -- true {dir}", "must begin with {dir}"),
        ("-- true {dir}", "nothing to compare"),
        ("--compare {dir}/weights.npy -- true {dir}", "left no weights.npy"),
        ("-- ./no-such-program {dir}", "cannot start ./no-such-program: No such file"),
        ("-- sh -c 'echo oh no; exit 7' {dir}", "even when unbroken, with exit status 7. Its output ends:\n    oh no"),
    ],
)
def test_a_drill_that_cannot_begin_says_why(arguments, words, capsys):
    assert main(["drill", *shlex.split(arguments)]) == 2
    assert words in "".join(capsys.readouterr())
