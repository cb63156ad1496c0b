"""The restore-point fuzzer: every single break, then random histories from a Hypothesis state machine."""

import secrets
from collections.abc import Iterator
from typing import NamedTuple

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, rule, run_state_machine_as_test

from ckptds.testing import scenarios
from ckptds.testing.reporting import reported
from ckptds.testing.subject import Fault, Subject
from ckptds.testing.trial import Saved, Trial

SHORT = 1000
"""A stream of up to this many elements is broken at every position."""


def fuzz(subject: Subject, max_examples: int, seed: int | None) -> None:
    seed = secrets.randbits(32) if seed is None else seed
    with reported(f"fuzz_restore_points(seed={seed})", subject):
        scenarios.every_break(subject, range(subject.last + 1) if subject.last <= SHORT else None)
        _random_histories(subject, max_examples, seed)
        for scenario in scenarios.CORE.values():  # So that what the core checks find is not left to luck either.
            if scenario is not scenarios.every_break:
                scenario(subject)


class _Move(NamedTuple):
    kind: str
    number: int = 0
    """How many elements to pass, or which state to save or restore."""
    new: bool = False
    from_file: bool = False


class _Player:
    def __init__(self, subject: Subject) -> None:
        self.trial = Trial(subject)
        self.states: dict[int, Saved] = {}
        self.moves: list[_Move] = []

    def play(self, move: _Move) -> None:
        self.moves.append(move)
        match move.kind:
            case "next":
                self.trial.read(move.number)
            case "advance":
                self.trial.advance(move.number)
            case "save":
                self.states[move.number] = self.trial.save()
            case "restore" if move.number in self.states:
                if move.new:
                    self.trial.renew()
                self.trial.restore(self.states[move.number], from_file=move.from_file)
            case "reset":
                self.trial.reset()
            case "finish":
                self.trial.finish()


def _random_histories(subject: Subject, max_examples: int, seed: int) -> None:
    failures: list[tuple[list[_Move], Fault]] = []
    counts = st.integers(1, 3) | st.integers(1, subject.last + 1)

    class Histories(RuleBasedStateMachine):
        states: Bundle[int] = Bundle("states")

        def __init__(self) -> None:
            super().__init__()
            self.player = _Player(subject)

        def play(self, move: _Move) -> None:
            try:
                self.player.play(move)
            except Fault as fault:
                failures.append((self.player.moves, fault))
                raise

        @rule(count=counts)
        def next(self, count: int) -> None:
            self.play(_Move("next", count))

        @rule(count=counts)
        def advance(self, count: int) -> None:
            self.play(_Move("advance", count))

        @rule(target=states)
        def save(self) -> int:
            self.play(_Move("save", number := len(self.player.states)))
            return number

        @rule(number=states, new=st.booleans(), from_file=st.booleans())
        def restore(self, number: int, new: bool, from_file: bool) -> None:
            self.play(_Move("restore", number, new, from_file))

        @rule()
        def reset(self) -> None:
            self.play(_Move("reset"))

        @rule()
        def run_off_the_end(self) -> None:
            self.play(_Move("finish"))

        def teardown(self) -> None:
            self.player.trial.driver.close()

    settings = hypothesis.settings(
        max_examples=max_examples,
        stateful_step_count=30,
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        run_state_machine_as_test(hypothesis.seed(seed)(Histories), settings=settings)
    except Exception:  # A fault that comes and goes reaches us inside one of Hypothesis's own errors.
        if not failures:
            raise
    if failures:
        raise _shrunk(subject, *failures[0])


def _shrunk(subject: Subject, moves: list[_Move], fault: Fault) -> Fault:
    """Hypothesis's own shrinker knows nothing of what moves mean, and needs many times as many runs."""
    while True:
        for simpler in _simpler(moves):
            player = _Player(subject)
            try:
                for move in [*simpler, _Move("finish")]:
                    player.play(move)
            except Fault as found:
                moves, fault = player.moves[: len(simpler)], found
                break
            finally:
                player.trial.driver.close()
        else:
            return fault


def _simpler(moves: list[_Move]) -> Iterator[list[_Move]]:
    for length in sorted({len(moves) // 2, len(moves) // 4, 2, 1} - {0}, reverse=True):
        for start in range(len(moves) - length + 1):
            yield moves[:start] + moves[start + length :]
    for index, move in enumerate(moves):
        others = [each for each in (move._replace(new=False), move._replace(from_file=False)) if each != move]
        if move.kind in ("next", "advance"):
            others += [
                move._replace(number=n) for n in sorted({1, move.number // 2, move.number - 1}) if 0 < n < move.number
            ]
        if move.kind in ("advance", "finish"):
            others.append(_Move("next", move.number or 1))
        yield from ([*moves[:index], other, *moves[index + 1 :]] for other in others)
