"""examples/train.py, run as a user runs it."""

import os
import pty
import random
import re
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

import ckptds
from ckptds.state.store import list_checkpoints, read_checkpoint
from ckptds.testing import drill
from tests.sampling import sampled

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "train.py"
STEPS = 300


def command(*arguments):
    return [sys.executable, str(SCRIPT), *map(str, arguments)]


def run(folder, *arguments):
    return subprocess.run(command(*arguments), cwd=folder, capture_output=True, text=True)


def start(folder, *arguments):
    return subprocess.Popen(command(*arguments), cwd=folder, stdout=subprocess.PIPE, text=True)


def saved_step(folder):
    files = list_checkpoints(folder / "checkpoints")
    return int(files[0].stem.rpartition("-")[2]) if files else 0


def final_weights(folder):
    with list_checkpoints(folder / "checkpoints")[0].open("rb") as file:
        step, _, model = read_checkpoint(file, file.name)
    assert step == STEPS
    return {name: array.tobytes() for name, array in model["weights"].items()}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Small enough that a run crosses several epochs, large enough that one epoch overflows the shuffle buffer."""
    words = random.Random(0).choices(["to", "be", "or", "not", "café", "that"], k=22_000)
    path = tmp_path_factory.mktemp("corpus") / "words.txt"
    path.write_text("".join(f"{a} {b}\n" for a, b in zip(words[::2], words[1::2], strict=True)), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("unbroken")
    result = run(folder, corpus, "--steps", STEPS)
    assert result.returncode == 0, result.stderr
    return folder, result.stdout.splitlines()[-1]


def test_loss_falls_on_the_default_corpus(tmp_path):
    result = run(tmp_path, "--steps", 200)
    assert (result.returncode, result.stderr) == (0, "")
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", result.stdout))
    assert first > 5.4  # A blind guess at one of 256 bytes costs 5.55.
    assert last < 2.8


@pytest.mark.thorough
@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="the drill needs Linux")
@pytest.mark.parametrize(("name", "kills", "save_every"), [("KILL", 6, 3), ("TERM", 2, 10**6)])
def test_it_passes_the_drill(corpus, name, kills, save_every):
    words = command(corpus, "--steps", STEPS, "--save-every", save_every, "--checkpoints", "{dir}/checkpoints")
    report = drill(words, kills=kills, signal=name, compare="{dir}/checkpoints")
    assert len(report.kills) == kills and f"all {STEPS} batches" in report.verdict


@pytest.mark.parametrize("number", sampled([signal.SIGTERM, signal.SIGINT], 2), ids=lambda number: number.name)
def test_a_signal_saves_at_the_next_step_boundary(tmp_path, corpus, unbroken, number):
    arguments = corpus, "--steps", STEPS, "--save-every", 10**6
    with start(tmp_path, *arguments) as process:
        next(line for line in process.stdout if line.startswith("step"))
        process.send_signal(number)
        step = int(re.search(r"Stopped and saved at step (\d+)", process.stdout.read())[1])
    assert process.returncode == 128 + number
    assert 0 < step == saved_step(tmp_path) < STEPS
    assert run(tmp_path, *arguments).stdout.startswith(f"Resuming at step {step},")
    assert final_weights(tmp_path) == final_weights(unbroken[0])


def test_a_finished_run_says_so_and_trains_no_further(corpus, unbroken):
    folder, last_line = unbroken
    files = list_checkpoints(folder / "checkpoints")
    first, last = run(folder, corpus, "--steps", STEPS).stdout.splitlines()
    assert first.startswith(f"Already finished at step {STEPS}")
    assert last == last_line
    assert list_checkpoints(folder / "checkpoints") == files


def test_a_terminal_shows_a_progress_bar(tmp_path, corpus):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    try:
        subprocess.run(command(corpus, "--steps", 2), cwd=tmp_path, stderr=terminal, check=True)
        os.set_blocking(screen, False)
        assert b"0/2" in os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no file matches"), (b"", "no text"), (b"caf\xe9\n", "not valid utf-8")]
)
def test_a_bad_file_gets_one_line(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "book.txt").write_bytes(content)
    result = run(tmp_path, "book.txt")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert cause in line and "book.txt" in line


def test_another_encoding_can_be_named(tmp_path):
    (tmp_path / "book.txt").write_bytes(b"caf\xe9 au lait\n" * 100)
    assert run(tmp_path, "book.txt", "--encoding", "cp1252", "--steps", 1).returncode == 0


def test_a_checkpoint_of_other_data_gets_one_line(tmp_path, unbroken):
    (tmp_path / "other.txt").write_text("other words\n")
    result = run(tmp_path, "other.txt", "--checkpoints", unbroken[0] / "checkpoints")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "other data" in line and "--checkpoints" in line


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_it_runs_outside_the_checkout_from_a_wheel_and_from_a_git_url(tmp_path, corpus):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}

    def call(*words, cwd=tmp_path):
        result = subprocess.run(list(map(str, words)), cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    source = tmp_path / "source"  # A repository of the working tree, so that uncommitted changes are tested too.
    shutil.copytree(ROOT / "ckptds", source / "ckptds", ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", ROOT / "README.md", ROOT / ".gitignore", *ROOT.glob("LICENSE*")]:
        shutil.copy(path, source)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for words in [["init"], ["add", "."], ["commit", "--no-verify", "-m", "Add the package"]]:
        call(*git, *words, cwd=source)

    call(sys.executable, "-m", "venv", "venv")
    python = tmp_path / "venv" / "bin" / "python"
    call(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", source)
    [wheel] = (tmp_path / "wheels").glob(f"ckptds-{ckptds.__version__}-*.whl")
    shutil.copy(SCRIPT, tmp_path)

    for requirement, steps, greeting in [
        (f"{wheel}[examples]", 5, "Starting at step 0"),
        (f"ckptds[examples] @ git+file://localhost{source}", 10, "Resuming at step 5"),
    ]:
        call(python, "-m", "pip", "install", "--no-compile", requirement)
        assert call(python, "-c", "import ckptds; print(ckptds.__file__)").startswith(str(tmp_path / "venv"))
        output = call(python, "train.py", corpus, "--steps", steps)
        assert output.startswith(greeting) and f"Done: {steps} steps" in output
        call(python, "-m", "pip", "uninstall", "--yes", "ckptds")
