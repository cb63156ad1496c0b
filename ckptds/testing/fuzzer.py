"""The restore-point fuzzer: every single break, then random histories from a Hypothesis state machine."""

import secrets
from typing import NoReturn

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


def _random_histories(subject: Subject, max_examples: int, seed: int) -> None:
    faults: list[Fault] = []
    counts = st.integers(1, 3) | st.integers(1, subject.last + 1)

    class Noting(Trial):
        def fail(self, text: str, cause: BaseException | None = None) -> NoReturn:
            try:
                super().fail(text, cause)
            except Fault as fault:
                faults.append(fault)
                raise

    class Histories(RuleBasedStateMachine):
        states: Bundle[Saved] = Bundle("states")

        def __init__(self) -> None:
            super().__init__()
            self.trial = Noting(subject)

        @rule(count=counts)
        def next(self, count: int) -> None:
            self.trial.read(count)

        @rule(count=counts)
        def advance(self, count: int) -> None:
            self.trial.advance(count)

        @rule(target=states)
        def save(self) -> Saved:
            return self.trial.save()

        @rule(saved=states, new=st.booleans(), from_file=st.booleans())
        def restore(self, saved: Saved, new: bool, from_file: bool) -> None:
            if new:
                self.trial.renew()
            self.trial.restore(saved, from_file=from_file)

        @rule()
        def reset(self) -> None:
            self.trial.reset()

        @rule()
        def run_off_the_end(self) -> None:
            self.trial.finish()

        def teardown(self) -> None:
            self.trial.driver.close()

    settings = hypothesis.settings(
        max_examples=max_examples,
        stateful_step_count=30,
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        run_state_machine_as_test(hypothesis.seed(seed)(Histories), settings=settings)  # type: ignore[no-untyped-call]
    except Exception:  # A fault that comes and goes reaches us inside one of Hypothesis's own errors.
        if not faults:
            raise
    if faults:
        raise min(reversed(faults), key=lambda fault: len(fault.lines))
