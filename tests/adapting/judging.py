"""Plays a history through the public API, and holds each outcome to docs/adapting.md."""

import math
import random
import re
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import ckptds
from tests.adapting.recipes import MARKS, OVER, After, Batch, Change, Distribute

MOST_STEPS = 5000
PRECAUTIONS = re.compile("may have changed with the function that makes the dataset|by_epoch numbers its epochs")
"""Warnings of what a state cannot rule out, but our recipes never do. So they excuse nothing."""


class Fault(AssertionError):
    def __init__(self, kind, detail=""):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


def may_refuse(change, after):
    inside_and_held = After.OWNER in after and After.BUFFER in after
    return After.INDEX in after or inside_and_held or (After.RANKS in after and change is not Change.FUNCTION)


def may_cost_records(change, after):
    """A change inside an inner dataset is also an edit of the function that makes it."""
    if change is Change.COUNT and After.REGROUPING in after:
        return True
    return (change is Change.FUNCTION or After.OWNER in after) and bool(after & (After.BUFFER | After.INDEX))


def may_wait(change, after):
    return (change in (Change.COUNT, Change.MIXTURE) or After.OWNER in after) and After.SEQUEL in after


class Job:
    """One version of a recipe, on all of its shards or ranks."""

    def __init__(self, run, version, world_size):
        self.run, self.version, self.world_size = run, version, world_size
        self.code = run.recipe.code(version)
        self.iterators = [
            run.stack.enter_context(self.build(n).iterator(epoch=run.epoch)) for n in range(world_size * run.shards)
        ]

    def build(self, number):
        names = {"__name__": "recipe", "ckptds": ckptds, "Dataset": ckptds.Dataset, "np": np, "folder": self.run.folder}
        names |= {"shards": self.run.shards, "shard": number, "world_size": self.world_size, "rank": number}
        return eval(self.code, names)

    def save(self):
        blobs = [it.save_state() for it in self.iterators]
        return [ckptds.merge_states(blobs)] if self.run.on_ranks else blobs

    def restore(self, blobs, adapt=False):
        """Returns the warnings."""
        with warnings.catch_warnings(record=True, action="always", category=ckptds.CheckpointWarning) as caught:
            for number, it in enumerate(self.iterators):
                it.restore_state(blobs[number % len(blobs)], adapt=adapt)
        return [str(each.message) for each in caught if each.category is ckptds.CheckpointWarning]

    def step(self):
        """The values of one step, or None at the end."""
        found = [next(it, None) for it in self.iterators]
        ended = [each is None for each in found]
        if self.run.on_ranks and any(ended) and not all(ended):
            raise Fault("ranks take unequal steps", f"at step {max(it.position for it in self.iterators)}")
        values = [x for each in found if each is not None for x in np.ravel(each).tolist()]
        return None if all(ended) or set(values) == {OVER} else values

    def read(self, count):
        """Up to `count` steps, and the state before each."""
        steps, states = [], [self.save()]
        while len(steps) < count and (values := self.step()) is not None:
            steps.append(values)
            states.append(self.save())
        return steps, states

    def close(self):
        for it in self.iterators:
            it.close()


class Run:
    def __init__(self, history, stack):
        self.recipe, self.shards, self.stack = history.recipe, history.shards, stack
        self.choose = random.Random(history.seed)
        self.epoch = self.choose.choice([0, 0, 2])
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.on_ranks = isinstance(self.recipe, Distribute)
        self.after = dict(self.recipe.knobs())
        self.versions, self.seen, self.outcomes, self.story = [], Counter(), [], []
        self.slack = 0
        """How many records may be lost, or repeat, because warnings said so."""

    def start(self, version, world_size=None):
        """None if `distribute` refuses the parts."""
        self.recipe.write(version, self.folder)
        try:
            return Job(
                self, version, world_size or (self.choose.choice(self.recipe.world_sizes) if self.on_ranks else 1)
            )
        except ValueError as error:
            if not str(error).startswith("distribute: "):
                raise

    def read(self, job, count):
        steps, states = job.read(count)
        self.story.append(f"  {len(steps)} steps on {len(job.iterators)}")
        records = [x % MARKS for values in steps for x in values if x != OVER and x % MARKS]
        self.seen.update(records)
        if self.outcomes:
            self.check_effect(job.version, steps, records)
            self.check_plain_restore(job, steps, states)

    def check_effect(self, version, steps, records):
        """With nothing in the way, a new size holds from the next batch, and what is now left out comes no more."""
        last = self.recipe.input if self.on_ranks else self.recipe
        if isinstance(last, Batch) and self.shards == 1:
            sizes, size = [len(values) for values in steps], version[last.knob]
            if max(sizes, default=0) > size or sum(each < size for each in sizes) > len(self.versions):
                raise Fault("batches have the wrong size", sizes)
        turned = [knob for knob in version if any(each[knob] != version[knob] for each in self.versions)]
        if not any(self.after[knob] & (After.BUFFER | After.INDEX | After.COUNTER) for knob in turned):
            allowed = set(self.recipe.bounds([version]).most)
            if "waits" not in self.outcomes and not allowed.issuperset(records):
                raise Fault("records come that the change leaves out", sorted(set(records) - allowed))

    def check_plain_restore(self, job, steps, states):
        """Once adapted, a run is like any other: its states need no `adapt`, and `advance` is as good as `next`."""
        start = self.choose.choice([0, self.choose.randint(0, len(steps))])
        skipped = self.choose.choice([0, self.choose.randint(0, len(steps) - start)])
        self.story.append(f"  (a plain restore after {start} of them, and advance({skipped}))")
        again = self.start(job.version, job.world_size)
        if warned := again.restore(states[start]):
            raise Fault("a plain restore warns", warned[0])
        for it in again.iterators:
            it.advance(skipped)
        expected = steps[start + skipped :]
        if (found := [again.step() for _ in expected]) != expected:
            raise Fault("a plain restore gives another stream", f"{found}, not {expected}")
        again.close()

    def adapt(self, job, turns):
        """The job that goes on: the new one, or after a refusal the old one."""
        turns = {knob: value for knob, value in turns.items() if knob.may_turn(job.version[knob], value)}
        blobs, version = job.save(), job.version | turns
        if len({it.position > 0 for it in job.iterators}) > 1:
            return job  # An empty shard's state is that of a new run, which takes any change.
        if not turns or not (new := self.start(version)):
            return job
        changes = [(knob.change, self.after[knob]) for knob in turns]
        self.story.append(new.code)
        try:
            warned = new.restore(blobs, adapt=True)
        except ckptds.MismatchError as error:
            self.story.append(f"  refused: {error}")
            if "not deterministic" in str(error):
                raise Fault("refused for a false reason") from None
            if not any(may_refuse(*each) for each in changes):
                raise Fault("a valid change is refused") from None
            self.outcomes.append("refused")
            new.close()
            self.recipe.write(job.version, self.folder)
            return job
        job.close()
        self.versions.append(version)
        self.story += [f"  warned: {text}" for text in warned[:1]]
        if not warned:
            self.outcomes.append("exact")
        elif any(may_cost_records(*each) for each in changes):
            self.outcomes.append("may cost records")
            only_buffers = not any(after & (After.INDEX | After.OWNER) for _, after in changes)
            self.slack += self.recipe.capacity * self.shards if only_buffers else math.inf
        elif any(may_wait(*each) for each in changes):
            self.outcomes.append("waits")
        elif all(map(PRECAUTIONS.search, warned)):
            self.outcomes.append("exact")
        else:
            raise Fault("an exact change is warned about")
        return new

    def play(self, phases):
        self.versions.append({knob: knob.values[0] for knob in self.after})
        if not (job := self.start(self.versions[0])):
            return
        self.story.append(job.code)
        for steps, turns in phases:
            self.read(job, steps)
            job = self.adapt(job, turns)
        self.read(job, MOST_STEPS)
        if job.step() is not None:
            raise Fault("the stream does not end")
        self.check_records()

    def check_records(self):
        bounds = self.recipe.bounds(self.versions)
        checks = {
            "records repeat": self.seen - Counter(bounds.most),
            "records are lost": Counter(bounds.least) - self.seen,
            "a change has no effect": Counter(bounds.last if "waits" not in self.outcomes else []) - self.seen,
        }
        for kind, records in checks.items():
            if records.total() > self.slack:
                how = "beyond a buffer's worth" if self.slack else "in silence"
                raise Fault(f"{kind} {how}", sorted(records.elements()))


def check(history):
    """Returns the outcome of each change. A `Fault` has the history as a note."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # Only those of a restore are judged.
        run = Run(history, stack)
        try:
            run.play(history.phases)
        except Exception as error:
            fault = error if isinstance(error, Fault) else Fault(f"{type(error).__name__} is raised", error)
            fault.add_note("\n".join([f"history {history.seed!r}, in epoch {run.epoch}:", *run.story]))
            raise fault from (None if fault is error else error)
    return run.outcomes
