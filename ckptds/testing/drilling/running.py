"""One run of the command, to its end or to the moment of a kill."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptds.common.progress import Progress
from ckptds.state import recording
from ckptds.testing.drilling import supervisor
from ckptds.testing.drilling.events import Call, Event, Run, Write
from ckptds.testing.drilling.planning import Clock, Moment
from ckptds.testing.drilling.watching import Watcher

GRACE = 60
"""Seconds that a program has for ending after a signal that it can catch."""
_SHORTEST_WAIT, _LONGEST_WAIT, _LIST_EVERY = 0.0005, 0.02, 0.25
_VERBS = {"begin": "had just begun {}", "close": "had just closed {}", "rename": "had just renamed a file to {}"}


class CannotRunError(Exception):
    """The command cannot be started, or the time is up."""


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    folder: Path
    """What `{dir}` stands for."""
    cwd: str | os.PathLike[str] | None
    env: Mapping[str, str]
    signal: signal.Signals
    deadline: float


def run_once(program: Program, notes: Path, clock: Clock, moment: Moment | None, progress: Progress) -> Run:
    """Run the program, with its output and its iterators' log in the new folder `notes`."""
    notes.mkdir()
    wait_at = moment.ticks if moment and not moment.writes and clock.rank is not None else 0
    (notes / recording.ORDERS).write_text(" ".join(map(str, [clock.rank or 0, wait_at, *clock.uncounted])))
    (notes / recording.LOG).touch()
    run = Run(notes / "output.txt")
    countdown = _Countdown(clock, moment)
    began = time.monotonic()
    listed_at, end_by, wait = 0.0, float("inf"), _LONGEST_WAIT
    with (
        open(notes / recording.LOG) as log,
        contextlib.closing(Watcher(program.folder)) as watcher,
        contextlib.closing(_Processes(program, notes, run.output)) as processes,
    ):
        watcher.set_groups([processes.leader])
        unfinished, batches, written = "", 0, 0
        while True:
            ready = select.select([watcher.fileno(), processes.fileno()], [], [], wait)[0]
            wait = _SHORTEST_WAIT if ready else min(2 * wait, _LONGEST_WAIT)
            writes = list(watcher.writes())
            *lines, unfinished = (unfinished + log.read()).split("\n")
            events: list[Event] = [*map(Call.parse, lines), *writes]
            run.events += events
            batches += sum(isinstance(event, Call) and event.kind == "batch" for event in events)
            written += len(writes)
            now = time.monotonic()
            if processes.fileno() in ready:
                processes.listen()
            if processes.gone or now > end_by or (processes.status is not None and not run.killed):
                break
            if not run.killed and (when := countdown.reached(events, now - began)):
                run.killed, run.killed_in_a_save = when, bool(moment and moment.writes)
                if program.signal == signal.SIGKILL:
                    break
                processes.send(program.signal)
                (notes / recording.RELEASE).touch()
                end_by = now + GRACE
            if now > program.deadline:
                raise CannotRunError("the time limit was reached. Shorten the run, or raise the timeout")
            if now - listed_at > _LIST_EVERY:
                watcher.set_groups(processes.groups())
                listed_at = now
                progress.advance(note=f"{batches} batches, {written} writes")
            if not select.select([watcher], [], [], 0)[0]:
                watcher.release()
    run.status, run.seconds = processes.status, time.monotonic() - began
    return run


class _Countdown:
    """Counts a run's events up to a moment."""

    def __init__(self, clock: Clock, moment: Moment | None) -> None:
        self._clock, self._moment = clock, moment
        self._ticks = self._writes = 0

    def reached(self, events: list[Event], seconds: float) -> str | None:
        """If the moment has come, its description."""
        if self._moment is None:
            return None
        if self._moment.seconds:
            return f"after {seconds:.1f} s" if seconds >= self._moment.seconds else None
        return next(self._descriptions(self._moment, events), None)

    def _descriptions(self, moment: Moment, events: list[Event]) -> Iterator[str]:
        for event in events:
            self._writes += isinstance(event, Write) and self._ticks >= moment.ticks
            self._ticks += self._clock.ticks(event)
            if isinstance(event, Call):
                if event.kind == "wait":
                    yield f"as it drew its batch {self._ticks}"
            elif moment.writes:
                if self._writes == moment.writes:
                    after = f"{'save' if self._clock.pattern else 'batch'} {self._ticks}"
                    yield f"inside a save, after its {after}, when it {_VERBS[event.kind].format(event.path)}"
            elif self._clock.pattern and self._ticks == moment.ticks:
                yield f"after its save {self._ticks}, of {event.path}"


class _Processes:
    """The command's processes, under their supervisor."""

    def __init__(self, program: Program, notes: Path, output: Path) -> None:
        self.status: int | None = None
        self.gone = False
        with open(output, "wb") as file:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, *program.command],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                cwd=program.cwd,
                env={"PYTHONUNBUFFERED": "1", **program.env, recording.VARIABLE: str(notes)},
                start_new_session=True,
            )
        answer = self._line()
        if not answer.isdecimal():
            self.close()
            raise CannotRunError(f"cannot start {program.command[0]}: {answer}")
        self.leader = int(answer)

    def fileno(self) -> int:
        assert self._supervisor.stdout
        return self._supervisor.stdout.fileno()

    def listen(self) -> None:
        if line := self._line():
            self.status = int(line)
        else:
            self.gone = True

    def groups(self) -> list[int]:
        return list(supervisor.descendants(self._supervisor.pid).values())

    def send(self, number: int) -> None:
        """To the command's process group, as a terminal does. A launcher passes it on to its ranks."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.leader, number)

    def close(self) -> None:
        """Kill every process that is left, and wait until all have gone."""
        self._supervisor.communicate(b"k")

    def _line(self) -> str:
        assert self._supervisor.stdout
        return self._supervisor.stdout.readline().decode().strip()
