"""The drill's course: an unbroken trial, a broken one, and on a fault those that narrow down its cause."""

import glob
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from signal import Signals

from ckptds.common import checks
from ckptds.common.progress import Progress
from ckptds.testing.drilling import blaming
from ckptds.testing.drilling.blaming import Fault, Trial
from ckptds.testing.drilling.contents import contents
from ckptds.testing.drilling.planning import Clock, Moment, between_saves, clock_of, plan
from ckptds.testing.drilling.running import CannotRunError, Program, run_once

PASSED, FAULT, UNJUDGED = 0, 1, 2
KILLS, TIMEOUT = 4, 3600
_HEADINGS = {PASSED: "Passed", FAULT: "Failed", UNJUDGED: "Not judged"}
_DIR = "{dir}"


@dataclass(frozen=True)
class DrillReport:
    """What a drill found. It prints as the command does.

    Attributes:
        status: 0 for a pass, 1 for a fault, and 2 if the program could not be judged.
        verdict: The reason, in words.
        kills: When each kill of the deciding trial came, in words.
        repeat: The shell command that repeats the drill.
        folder: Where each trial's files and each run's output are kept, unless the drill passed.
    """

    status: int
    verdict: str
    kills: tuple[str, ...]
    repeat: str
    folder: Path | None

    def __str__(self) -> str:
        lines = [f"{_HEADINGS[self.status]}: {self.verdict}"]
        if self.status != PASSED:
            lines += [f"Kill {number}: {when}" for number, when in enumerate(self.kills, 1)]
            lines += [f"Files and output: {self.folder}", f"To repeat: {self.repeat}"]
        return "\n".join(lines)


def drill(
    command: Sequence[str | os.PathLike[str]],
    *,
    kills: int = KILLS,
    seed: int = 0,
    signal: str | int = "KILL",
    compare: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    timeout: float = TIMEOUT,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    progress: Callable[[str], object] | None = None,
    check: bool = True,
) -> DrillReport:
    """Run a training program unbroken, then again while killing and restarting it, and compare the two. It needs Linux.

    Args:
        command: The program and its arguments. `{dir}` stands for a fresh folder for each trial, where the program
            must keep its checkpoints.
        kills: How often to kill it.
        seed: Chooses the moments of the kills.
        signal: What to kill it with, such as "TERM" for a program that saves when it is told to stop.
        compare: Files, folders or globs under `{dir}` that must end up the same. Batches from ckptds always must.
        timeout: Seconds for the whole drill.
        cwd: The folder to run in.
        env: Variables to add to the environment.
        progress: Is called with a line of text as each run begins and ends, such as `print`.
        check: Raise `AssertionError` unless the drill passes. With `False`, look at the report's `status`.

    For example:

        drill([sys.executable, "train.py", "--out", "{dir}"], compare=["{dir}/weights.npy"])
    """
    if isinstance(command, str | bytes):
        raise TypeError(f"drill: command must be a list of words, such as shlex.split({command!r})")
    words = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command]
    paths = [os.fspath(path) for path in ([compare] if isinstance(compare, str | os.PathLike) else compare)]
    variables = dict(env or {})
    kills, seed = checks.positive("drill: kills", kills), checks.natural("drill: seed", seed)
    number = _signal(signal)
    _check_arguments(words, variables, paths, timeout)

    options = ["--kills", str(kills), "--seed", str(seed), "--signal", number.name.removeprefix("SIG")]
    options += [word for path in paths for word in ("--compare", path)]
    options += ["--timeout", f"{timeout:g}"] if timeout != TIMEOUT else []
    setting = ["env", *(f"{name}={value}" for name, value in variables.items())] if variables else []
    repeat = shlex.join(["ckptds", "drill", *options, "--", *setting, *words])
    repeat = f"cd {shlex.quote(os.fspath(cwd))} && {repeat}" if cwd else repeat

    root = Path(tempfile.mkdtemp(prefix="ckptds-drill-"))
    folder = root / "dir"  # One path for all trials, since programs write their paths into their files.
    program = Program(
        [word.replace(_DIR, str(folder)) for word in words],
        folder,
        cwd,
        os.environ | {name: value.replace(_DIR, str(folder)) for name, value in variables.items()},
        number,
        time.monotonic() + timeout,
    )
    trials = _Trials(program, paths, progress or (lambda line: None))
    status = PASSED
    try:
        status, verdict = trials.judge(kills, seed)
    except (CannotRunError, OSError) as error:
        status, verdict = UNJUDGED, f"in {trials.doing}, {error}."
    finally:
        if status == PASSED:  # Or the drill was interrupted.
            shutil.rmtree(root, ignore_errors=True)
    report = DrillReport(status, verdict, trials.kills, repeat, None if status == PASSED else root)
    if check and status != PASSED:
        raise AssertionError(str(report))
    return report


def _signal(name: str | int) -> Signals:
    known = {key: each for each in Signals for key in (each.name, each.name.removeprefix("SIG"), str(each.value))}
    found = known.get(str(name).upper())
    if found is None or found.name in ("SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGCONT"):
        raise ValueError(f"drill: signal must be one that ends a program, such as KILL, TERM or INT, but got {name!r}")
    return found


def _check_arguments(words: list[str], variables: dict[str, str], paths: list[str], timeout: float) -> None:
    if not sys.platform.startswith("linux"):
        raise OSError("drill: it needs Linux, whose inotify lets it stop a program inside a save. Use a container.")
    if not words or not any(_DIR in word for word in [*words, *variables.values()]):
        raise ValueError(
            "drill: the command must name {dir}, the fresh folder for a trial's checkpoints, as in "
            "python train.py --out {dir}, or sh -c 'cd {dir} && python /path/to/train.py'"
        )
    for path in paths:
        if not path.startswith(_DIR):
            raise ValueError(f"drill: a path to compare must begin with {{dir}}, as in {{dir}}/model.pt, not {path!r}")
    if not timeout > 0:
        raise ValueError(f"drill: timeout must be a positive number of seconds, but got {timeout!r}")


class _Trials:
    """Runs the trials that it takes to reach a verdict."""

    def __init__(self, program: Program, paths: list[str], say: Callable[[str], object]) -> None:
        self.doing = ""
        self.kills: tuple[str, ...] = ()
        self._program, self._paths, self._say = program, paths, say
        self._clock = Clock()

    def judge(self, kills: int, seed: int) -> tuple[int, str]:
        unbroken = self._trial("unbroken", [])
        if problem := self._unfit(unbroken):
            return UNJUDGED, problem
        self._clock = clock_of(unbroken.runs[0])
        moments = plan(unbroken.runs[0], self._clock, kills, seed)
        broken = self._trial("broken", moments)
        if fault := blaming.find_fault(unbroken, broken, self._clock):
            return self._narrow(fault, unbroken, broken, moments)
        if not blaming.has_resumed(unbroken, broken, self._clock):
            return UNJUDGED, (
                "no kill was seen to come after a checkpoint and before the end, so no restart had anything to resume. "
                "Make the program save under {dir} several times in a run."
            )
        return PASSED, self._summary(unbroken)

    def _unfit(self, unbroken: Trial) -> str | None:
        [run] = unbroken.runs
        if run.status != 0:
            return f"the program fails even when unbroken, with {blaming.failure(run)}"
        if missing := [path for path, parts in unbroken.files.items() if not parts]:
            return f"the unbroken run left no {missing[0]} to compare."
        if not self._paths and not run.ranks():
            return "there is nothing to compare, since the program draws no batches from ckptds. Name its result files."
        return None

    def _narrow(self, fault: Fault, unbroken: Trial, broken: Trial, moments: list[Moment]) -> tuple[int, str]:
        """Rule out that the program differs from itself, and tell a broken save from a wrong restore."""
        kills = self.kills
        if doubt := self._unrepeatable(fault, unbroken, broken):
            self.kills = kills
            return UNJUDGED, doubt
        if any(run.killed_in_a_save for run in broken.runs):
            gentle = self._trial("broken-between-saves", between_saves(moments))
            if plain_fault := blaming.find_fault(unbroken, gentle, self._clock):
                fault, kills = plain_fault, self.kills
            elif blaming.has_resumed(unbroken, gentle, self._clock):
                self.kills = kills
                return FAULT, (
                    "the checkpoint is not atomic: the program resumes after kills between saves, but not after one "
                    "inside a save. Write all of it under another name, then rename that, as CheckpointStore does.\n"
                    f"What was seen: {fault.seen}"
                )
        if fault.side == "start" and not unbroken.runs[0].calls("save"):
            # What was taken for checkpoints may be a file of metrics, with the real ones further apart than the kills.
            late = self._trial("broken-late", [Moment(max(1, self._clock.count(unbroken.runs[0]) - 1))])
            if late_fault := blaming.find_fault(unbroken, late, self._clock):
                return FAULT, str(late_fault)
            if blaming.has_resumed(unbroken, late, self._clock):
                return PASSED, self._summary(unbroken)
        self.kills = kills
        return FAULT, str(fault)

    def _unrepeatable(self, fault: Fault, unbroken: Trial, broken: Trial) -> str | None:
        """How the program differs from itself without any kill, if that could explain the fault."""
        if len(broken.runs) == 1:  # It ended before its first kill, so it was unbroken too.
            difference: str | None = fault.seen
        elif fault.side in ("data", "files"):
            again = self._trial("unbroken-again", [])
            if again.runs[0].status:
                return f"the program sometimes fails when unbroken, with {blaming.failure(again.runs[0])}"
            difference = blaming.data_difference(unbroken, again)
            if fault.side == "files":
                difference = difference or blaming.file_difference(unbroken, again)
        else:
            return None
        return difference and (
            f"the program is not repeatable even when unbroken: between two such runs, {difference}.\n"
            "Seed every generator, use deterministic kernels, keep all that it saves under {dir}, and compare only "
            "files that hold no times."
        )

    def _trial(self, name: str, moments: list[Moment]) -> Trial:
        folder, runs = self._program.folder, []
        kept = folder.with_name(name)
        folder.mkdir()
        kept.mkdir()
        self.kills = ()
        for number, moment in enumerate([*moments, None], 1):
            self.doing = f"run {number} of the {name} trial" if moments else f"the {name} run"
            self._progress("started")
            with Progress(self.doing) as progress:
                run = run_once(self._program, kept / f"run-{number}", self._clock, moment, progress)
            runs.append(run)
            if not run.killed:
                self._progress(f"ended with status {run.status} after {run.seconds:.1f} s")
                break
            self._progress(f"killed {run.killed}")
            self.kills += (run.killed,)
        files = {path.removeprefix(f"{_DIR}/"): _read(folder, path) for path in self._paths}
        folder.rename(kept / "dir")
        return Trial(runs, files)

    def _progress(self, text: str) -> None:
        self._say(f"{self.doing}: {text}")

    def _summary(self, unbroken: Trial) -> str:
        [run] = unbroken.runs
        same = list(unbroken.files)
        if ranks := run.ranks():
            on = f" on {len(ranks)} ranks" if len(ranks) > 1 else ""
            same.insert(0, f"all {self._clock.count(run)} batches{on}")
        text = f"after {len(self.kills)} kill{'s' * (len(self.kills) > 1)}, the same as in an unbroken run: "
        return f"{text}{', '.join(same)}." + ("" if self._paths else " No file was compared.")


def _read(folder: Path, path: str) -> dict[str, str]:
    """The parts of what a path to compare names."""
    pattern = path.removeprefix(_DIR).lstrip("/")
    if (folder / pattern).exists():
        return contents(folder / pattern)
    names = sorted(glob.glob(pattern, root_dir=folder, recursive=True))
    return {f"{name}{part}": digest for name in names for part, digest in contents(folder / name).items()}
