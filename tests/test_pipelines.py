"""Random pipelines, driven through random histories and compared with their plain-list models.

The long run, which any number of processes can share by taking different seeds:

    python -m tests.test_pipelines --pipelines 10000 --seed 1
"""

import argparse
import contextlib
import faulthandler
import gc
import importlib
import itertools
import logging
import random
import sys
import tempfile
import threading
import time
import traceback
import warnings

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import ckptds
from ckptds.elements.nest import leaves_of
from ckptds.testing import run_core_tests, strategies
from ckptds.testing.records import END, contrast, record
from ckptds.testing.strategies.growing import NAMES
from tests.helpers import without_witness
from tests.sampling import sampled

HORIZON = 50
"""How far an endless pipeline is followed."""


class OneOff(MemoryError):
    """Of a kind that ignore_errors does not drop."""


class Tripwire:
    """Raises once, at a chosen call of a pipeline's functions, on whichever thread makes it."""

    lock = threading.Lock()
    calls_left = None

    def __call__(self):
        with self.lock:
            if self.calls_left is not None:
                Tripwire.calls_left = self.calls_left - 1 if self.calls_left else None
                if self.calls_left is None:
                    raise OneOff


def is_injected(error, was_armed):
    """A check of the witness, a restore's or a cache's, turns the error into a warning."""
    has_tripped = was_armed and Tripwire.calls_left is None
    return (
        isinstance(error, OneOff)
        or "again raised OneOff" in str(error)
        or (has_tripped and "again raised" in str(error))
    )


def trip():
    """A plain function, since a restore would warn of a callable whose attributes have changed."""
    Tripwire()()


def moves(runnings, errors):
    counts = st.integers(1, 4) | st.integers(1, 25)
    choices = [
        st.tuples(st.just("next"), counts),
        st.tuples(st.just("advance"), counts),
        st.tuples(st.just("save")),
        st.tuples(st.just("break"), runnings, st.integers(0, 5)),
        st.tuples(st.just("restore into new"), st.integers(0, 9), runnings, st.integers(0, 5)),
        st.tuples(st.just("restore into used"), st.integers(0, 9)),
    ]
    trips = [st.tuples(st.just("fail at call"), st.integers(0, 12))] * 2 * errors
    return st.lists(st.one_of(*choices, choices[0], *trips), min_size=3, max_size=12)


def scribble_on(element):
    for _, leaf in leaves_of(element):
        if isinstance(leaf, np.ndarray):
            leaf[...] = -7
        elif isinstance(leaf, list):
            leaf.append(-7)


class Job:
    """The ranks of one run, or a single iterator, beside the place in the model at which they should stand."""

    restores = None
    """At how many positions the straight run is restored, if not at all of them."""

    def __init__(self, pipeline, folder, epoch, running):
        self.pipeline, self.folder, self.epoch = pipeline, folder, epoch
        self.expected = [record(x) for x in pipeline.expected(HORIZON if pipeline.endless else None, epoch=epoch)]
        self.ranks, self.position, self.saw_end = [], 0, False
        self.errors = 0
        self.other_witness = bool(pipeline.world_sizes) and "collate=" in pipeline.expression()
        """Ranks take theirs before `collate`, and a run that skips its first elements has a shorter one, or none."""
        self.states = []
        self.blobs = self.straight_run()
        self.start(running, 0)

    def build(self, running):
        return self.pipeline.build(self.folder, running, on_call=trip)

    def straight_run(self):
        """Check the plainest way to run it, and a restore at each position. Returns the states."""
        ds, comparable = self.build(strategies.Running()), "from_stateful" not in self.pipeline.expression()
        with ds.iterator(epoch=self.epoch) as it:
            blobs = [it.save_state()]
            for position in range(len(self.expected) + (not self.pipeline.endless)):
                self.compare(position, next(it, END))
                blobs.append(it.save_state())
            starts = range(len(self.expected) + 1)
            if self.restores and self.restores < len(starts):
                starts = sorted(random.Random(self.pipeline.expression()).sample(starts, self.restores))
            for start in reversed(starts):
                it.restore_state(blobs[start])
                for position in range(start, min(start + 4, len(blobs) - 1)):
                    self.compare(position, next(it, END))
                    assert not comparable or it.save_state() == blobs[position + 1], f"restored at {start}"
        assert blobs[-1] == blobs[len(self.expected)], "seeing the end changed the state"
        if self.epoch == 0 and ds.cardinality() >= 0:
            assert not self.pipeline.endless and ds.cardinality() == len(self.expected)
            for position in range(0, len(self.expected), 3) if ds._stage.facts.indexable else ():
                self.compare(position, ds[position])
        return blobs if comparable else None

    def compare(self, position, element):
        expected = self.expected[position] if position < len(self.expected) else END
        found = END if element is END else record(element)
        assert found == expected, f"at position {position}: {contrast(expected, found)}"
        if element is not END:
            scribble_on(element)

    def start(self, running, world):
        self.close()
        sizes = self.pipeline.world_sizes
        size = sizes[world % len(sizes)] if sizes else 1
        profile = bool(running.where % 2)
        hypothesis.note(f"{size} x {self.pipeline.expression(running)}, profile={profile}")
        calls_left, Tripwire.calls_left = Tripwire.calls_left, None
        for rank in range(size):
            ds = self.build(running)
            ds = ds.distribute(size, rank) if sizes else ds
            self.ranks.append(ds.iterator(epoch=self.epoch, profile=profile))
        Tripwire.calls_left = calls_left

    def close(self):
        while self.ranks:
            with self.ranks.pop() as it:
                live, saved = it.stats().sources, ckptds.describe_state(it.save_state())["sources"]
                assert [(name, *each[:2]) for name, each in live.items()] == [(*each.values(),)[:3] for each in saved]

    def retried(self, it, call):
        """An error leaves the iterator before the element, or where it stood before the restore."""
        while True:
            before, was_armed = it.save_state(), Tripwire.calls_left is not None
            try:
                return call()
            except (OneOff, ckptds.CheckpointWarning) as error:
                if not is_injected(error, was_armed):
                    raise
                self.errors += 1
                assert it.save_state() == before

    def within(self, count):
        return min(count, len(self.expected) - self.position + (not self.pipeline.endless))

    def next(self, count):
        for _ in range(self.within(count)):
            rows = [self.retried(it, lambda it=it: next(it, END)) for it in self.ranks]
            if self.pipeline.world_sizes and any(each is not END for each in rows):
                assert max(map(len, rows)) - min(map(len, rows)) <= 1
                rows = [np.concatenate(rows)]
            self.compare(self.position, rows[0])
            self.position += rows[0] is not END

    def advance(self, count):
        goal = min(self.position + self.within(count), len(self.expected))
        self.saw_end |= goal < self.position + self.within(count)
        for it in self.ranks:
            while True:
                before, was_armed = it.position, Tripwire.calls_left is not None
                try:
                    assert it.advance(self.position + self.within(count) - before) == goal - before
                    break
                except (OneOff, ckptds.CheckpointWarning) as error:
                    if not is_injected(error, was_armed):
                        raise
                    self.errors += 1
                    assert before <= it.position <= goal
        self.position, self.other_witness = goal, True

    def save(self):
        blobs = [it.save_state() for it in self.ranks]
        blob = ckptds.merge_states(blobs) if len(blobs) > 1 else blobs[0]
        if self.blobs and not self.saw_end:
            compared = without_witness if self.other_witness else bytes
            assert compared(blob) == compared(self.blobs[self.position]), (
                f"the state at {self.position} depends on the way there"
            )
        self.states.append((blob, self.position, self.saw_end))

    def restore(self, number):
        blob, self.position, self.saw_end = self.states[number % len(self.states)]
        for it in self.ranks:
            self.retried(it, lambda it=it: it.restore_state(blob))

    def play(self, history):
        self.save()
        for move in history:
            match move:
                case "next", count:
                    self.next(count)
                case "advance", count:
                    self.advance(count)
                case ("save",):
                    self.save()
                case "break", running, world:
                    self.save()
                    self.start(running, world)
                    self.restore(-1)
                case "restore into new", number, running, world:
                    self.start(running, world)
                    self.restore(-1 - number)
                case "restore into used", number:
                    self.restore(-1 - number)
                case "fail at call", calls:
                    Tripwire.calls_left = calls
            assert {it.position for it in self.ranks} == {self.position}
        self.save()
        self.next(len(self.expected) + 1)
        self.save()


def check(pipeline, epoch, running, history):
    """Returns how many one-off errors came out of the iterators."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", ckptds.CheckpointWarning)
        with contextlib.closing(Job(pipeline, folder, epoch, running)) as job:
            try:
                job.play(history)
            finally:
                Tripwire.calls_left = None
    return job.errors


def cases(*, errors=False, processes=False, **options):
    runnings = strategies.runnings(processes=processes)
    pipelines = strategies.pipelines(**options)
    if processes:
        pipelines = pipelines.filter(lambda each: "process" in each.expression(strategies.Running(1, "process")))
        runnings |= strategies.runnings()
    first = strategies.runnings(processes=processes)
    return st.tuples(pipelines, st.sampled_from([0, 0, 1, 5]), first, moves(runnings, errors))


KINDS = {
    # The cases, and how many of them there are in a short run, or in a round of the long one.
    "threads": (cases(), 100),
    "one-off errors": (cases(errors=True), 80),
    "ranks": (cases(distributable=True, including="batch"), 30),
    "ranks and errors": (cases(distributable=True, errors=True), 20),
    "parts": (cases(distributable=True, including="partitioned"), 30),
    "processes": (cases(processes=True, max_operators=4), 3),
}


def for_examples(strategy, count, seed, test, shrink=True):
    """In short searches, since a long one spends most of its examples on other histories of the same pipeline."""

    def run(case):
        test(case)

    for first in range(0, count, 10):
        settings = hypothesis.settings(
            max_examples=min(count - first, 10) + 1,  # The first is always the simplest.
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            phases=[hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * shrink,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        hypothesis.seed(f"{seed} {first}")(settings(hypothesis.given(strategy)(run)))()


@pytest.fixture(autouse=True)
def every_way_of_profiling(monkeypatch):
    """Runs as short as these would have every step timed in full."""
    monkeypatch.setattr("ckptds.kernel.meters._ALLOWANCE", 0)
    monkeypatch.setattr("ckptds.kernel.meters._SAMPLED", 0.3)


@pytest.mark.parametrize("kind", sampled(KINDS, 6))
def test_any_history_follows_the_model(kind):
    errors = []
    for seed in range(30):  # Read-ahead can absorb an injected error, so go on until one has come out.
        for_examples(*KINDS[kind], seed, lambda case: errors.append(check(*case)))
        if any(errors) or "errors" not in kind:
            break
    assert any(errors) == ("errors" in kind)


@pytest.mark.parametrize("name", NAMES)
def test_each_operator_follows_the_model(name):
    for_examples(cases(including=name, max_operators=3), 5, name, lambda case: check(*case))


@pytest.mark.thorough
def test_any_pipeline_passes_the_core_checks(tmp_path):
    def passes(pipeline):
        run_core_tests(lambda: pipeline.build(tmp_path), num_outputs=12)

    for_examples(strategies.pipelines(max_operators=4), 25, 0, passes)


def main():
    parser = argparse.ArgumentParser(description="Fuzz until so many different pipelines have passed.")
    parser.add_argument("--pipelines", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--restores", type=int, help="restore at so many random positions, and not at every one")
    parser.add_argument("--shrink", nargs=2, metavar=("ROUND", "KIND"), help="repeat a failure, and make it small")
    arguments = parser.parse_args()
    Job.restores = arguments.restores
    logging.disable()
    gc.set_threshold(20_000)
    warnings.filterwarnings("ignore", "sample_from_datasets. the source .* is empty")
    seen, errors, failures, began = set(), [], 0, time.monotonic()
    each_operator = {name: (cases(including=name), 5) for name in NAMES}

    def one(case):
        if (code := repr(case[0])) in seen and not arguments.shrink:
            return
        faulthandler.dump_traceback_later(300, exit=True)  # A hang is a fault too.
        errors.append(check(*case))
        seen.add(code)

    if arguments.shrink:
        number, kind = arguments.shrink
        return for_examples(*(KINDS | each_operator)[kind], f"{arguments.seed} {number} {kind}", one)
    for number in itertools.count():
        for kind, (strategy, count) in (KINDS | each_operator).items():
            try:
                for_examples(strategy, count, f"{arguments.seed} {number} {kind}", one, shrink=False)
            except Exception:
                failures += 1
                print(f"{traceback.format_exc()}Failed. Add --shrink {number} {kind!r} to repeat that.", flush=True)
        print(
            f"seed {arguments.seed}: {len(seen)} different pipelines, "
            f"{sum(errors)} one-off errors, {failures} failures, {time.monotonic() - began:.0f} s",
            flush=True,
        )
        if len(seen) >= arguments.pipelines:
            return bool(failures)


if __name__ == "__main__":
    sys.exit(importlib.import_module("tests.test_pipelines").main())  # By its name, so that workers can import it.
