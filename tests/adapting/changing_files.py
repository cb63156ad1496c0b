"""Histories in which files change under a run. Every record is counted, and held to docs/troubleshooting.md."""

import random
import re
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import ckptds
from tests.adapting.corpora import KINDS, Corpus, by_id, only
from tests.adapting.judging import Fault

PASSES = 3
SHARDS = 2
MOST_HELD = 40
"""What the buffers of one iterator can hold, or a little more."""
AFTER_SOURCES = [
    ".shuffle(4, seed=1)",
    ".shuffle(3, seed=2)",
    ".prefetch(2)",
    ".batch(3).unbatch()",
    ".map(lambda x: np.array([x])).pack(4).unbatch()",
    ".filter(lambda x: x >= 0)",
    ".random_map(lambda x, rng: x, seed=1)",
    ".map(abs, num_parallel_calls=2)",
]


class Recipe:
    """Its code follows the corpora's options. In a sharded job all changes come early, so that shards share a pass."""

    def __init__(self, choose, folder):
        self.job = choose.choice(["alone"] * 4 + ["shards", "parts", "ranks"])
        self.is_sharded = self.job in ("shards", "parts")
        count = choose.choice([1, 1, 2])
        self.corpora = [Corpus(folder / f"c{n}", choose.choice(KINDS), choose, 1000 * n + 1) for n in range(count)]
        self.repeats_last = choose.random() < 0.4
        self.sources = [self.source(choose, corpus) for corpus in self.corpora]
        self.join = choose.choice(["Dataset.sample_from_datasets([{}, {}], seed=SEED)", "{}.concatenate({})"])
        self.tail = "".join(choose.sample(AFTER_SOURCES, choose.choice([0, 1, 1, 2])))

    def source(self, choose, corpus):
        kind, shard = corpus.kind, ".shard(SHARDS, i)" * self.is_sharded
        repeat = f".repeat({PASSES})" * (not self.repeats_last)
        mapped = f".map({kind.to_number})"
        if "INDEX" in kind.reader or choose.random() < 0.5:
            order = choose.choice(["", ".shuffle(seed=3)", ".shuffle(seed=3)"]) * kind.random_access
            steps = choose.choice([order + shard + mapped, order + mapped + shard, shard + order + mapped]) + repeat
            return lambda: corpus.reader(repr(corpus.pattern), f", exclude={corpus.excluded}") + steps
        order = choose.choice(["", ".shuffle(seed=3)", ".shuffle(seed=3)", ".shuffle(2, seed=3)"])
        paths = choose.choice([order + shard, shard + order]) + choose.choice(["", "", ".map(str)"])
        nesting = choose.choice([".flat_map({})", ".interleave({}, 2)", ".interleave({}, 3, 2, num_parallel_calls=2)"])
        inner = mapped + choose.choice(["", "", ".shuffle(2, seed=4)"])
        early = choose.random() < 0.4 and not self.is_sharded
        return lambda: (
            f"Dataset.list_files({corpus.pattern!r}, exclude={corpus.excluded}){paths}{repeat * early}"
            + nesting.format(f"lambda path: {corpus.reader('path')}{inner}")
            + repeat * (not early)
        )

    def code(self):
        sources = [source() for source in self.sources]
        code = self.join.format(*sources) if sources[1:] else sources[0]
        code = (
            code.replace("SEED", "i" if self.is_sharded else "1") + self.tail + f".repeat({PASSES})" * self.repeats_last
        )
        if self.job == "parts":
            return f"Dataset.partitioned(lambda i: {code}.batch(1), SHARDS)"
        return code + ".batch(4).distribute(SHARDS, i)" * (self.job == "ranks")


class Job:
    def __init__(self, recipe, stack):
        names = {"__name__": "recipe", "ckptds": ckptds, "Dataset": ckptds.Dataset, "np": np, "SHARDS": SHARDS}
        names |= {"by_id": by_id, "only": only}
        numbers = range(SHARDS if recipe.job in ("shards", "ranks") else 1)
        self.iterators = [stack.enter_context(eval(recipe.code(), names | {"i": i}).iterator()) for i in numbers]

    def save(self):
        return [it.save_state() for it in self.iterators]

    def restore(self, blobs, adapt=False):
        """Returns the warnings."""
        with warnings.catch_warnings(record=True, action="always", category=ckptds.CheckpointWarning) as caught:
            for it, blob in zip(self.iterators, blobs, strict=True):
                it.restore_state(blob, adapt=adapt)
        return [str(each.message) for each in caught]

    def read(self, count):
        """Up to `count` steps, the state before each and after the last, and the error that came first."""
        steps, states = [], [self.save()]
        try:
            while len(steps) < count:
                if not (found := [x for it in self.iterators if (x := next(it, None)) is not None]):
                    break
                steps.append([x for each in found for x in np.ravel(each).tolist() if x])
                states.append(self.save())
        except ckptds.DataError as error:
            return steps, states, error
        return steps, states, None


class Run:
    def __init__(self, seed, stack):
        self.choose, self.stack = random.Random(seed), stack
        self.recipe = Recipe(self.choose, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        self.seen, self.story, self.outcomes = Counter(), [], []
        self.bounds = {x: (PASSES, PASSES) for c in self.recipe.corpora for file in c.files.values() for x in file}
        """How often each record may come."""
        self.slack = 0
        """How many may lie outside their bounds, because a warning said so."""
        self.may_cost = self.may_overlap = False
        self.damaged = {}
        for corpus in self.recipe.corpora:
            if corpus.kind.damage and self.choose.random() < 0.7:
                corpus.damage(name := self.choose.choice(corpus.listed))
                self.damaged[corpus, name] = True
                self.story.append(f"{name} is damaged")

    def passes_begun(self, corpus):
        return max(self.seen[x] for file in corpus.files.values() for x in file)

    def limit(self, corpus, name, least, most):
        self.bounds.update(dict.fromkeys(corpus.files[name], (least, most)))

    def exclude(self, corpus, name):
        corpus.excluded.append(name)
        self.damaged.pop((corpus, name), None)
        self.limit(corpus, name, 0, min(self.passes_begun(corpus) + 1, PASSES))

    def delete(self, corpus, name):
        (corpus.folder / name).unlink()
        self.exclude(corpus, name)
        if corpus.is_numbered and self.choose.random() < 0.5:
            corpus.excluded.remove(name)
        self.may_cost = True
        self.may_overlap |= self.recipe.is_sharded and not corpus.kind.random_access

    def add(self, corpus, _):
        begun = self.passes_begun(corpus)
        self.limit(corpus, corpus.add(), PASSES - begun - 1, PASSES - begun)

    def repair(self, corpus, name):
        corpus.repair(name)
        del self.damaged[corpus, name]
        self.may_overlap |= self.recipe.is_sharded

    def skip(self, corpus, name):
        corpus.skips = True
        del self.damaged[corpus, name]
        self.limit(corpus, name, 0, PASSES)
        self.may_overlap |= self.recipe.is_sharded
        self.may_cost = True  # The function that makes the inner datasets has been edited.

    def change(self, error):
        self.may_cost = False
        if error:
            places = [place for place in self.damaged if place[1] in str(error) and str(place[0].folder) in str(error)]
            events = [
                (self.choose.choice([self.repair, self.repair, self.exclude, self.delete, self.skip]), *places[0])
            ]
        else:
            events = []
            for event in self.choose.sample([self.exclude, self.exclude, self.delete, self.add, self.add], 2):
                corpus = self.choose.choice(self.recipe.corpora)
                name = self.choose.choice(corpus.listed)
                if (not events or self.choose.random() < 0.4) and all(name != each[2] for each in events):
                    events.append((event if len(corpus.listed) > 4 else self.add, corpus, name))
        for event, corpus, name in events:
            self.story.append(f"{event.__name__} {corpus.folder.name}/{name}")
            self.outcomes.append(event.__name__)
            event(corpus, name)
            corpus.index_again()

    def adapt(self, blobs):
        job = Job(self.recipe, self.stack)
        self.story.append(self.recipe.code())
        for text in (warned := job.restore(blobs, adapt=True)):
            self.story.append(f"  {text}")
            if re.search("goes by index|the shares overlap|in the part that the run had read", text):
                if not (self.may_overlap or self.may_cost):
                    raise Fault("a needless warning", text)
                self.slack += 1000
            elif not self.may_cost:
                raise Fault("a needless warning", text)
        self.slack += MOST_HELD * SHARDS * bool(warned)
        self.outcomes.append("warned" if warned else "exact")
        return job

    def read(self, job, count):
        steps, states, error = job.read(count)
        self.story.append(f"  {len(steps)} steps" + f", then {error}" * bool(error))
        for place in {0, self.choose.randrange(len(states)), min(len(steps), 3)}:
            again = Job(self.recipe, self.stack)
            if warned := again.restore(states[place], adapt=self.choose.random() < 0.4):
                raise Fault("a later restore warns", warned[0])
            if again.read(len(wanted := steps[place : place + 12]))[0] != wanted:
                raise Fault("a later restore gives another stream", f"at step {place}")
        back = self.choose.choice([0, 0, min(len(steps), 2)]) * bool(error)
        self.seen.update(x for step in steps[: len(steps) - back] for x in step)
        return states[-1 - back], error

    def play(self):
        job = Job(self.recipe, self.stack)
        self.story.append(self.recipe.code())
        changes = self.choose.randint(1, 3)
        while True:
            steps = self.choose.randint(0, 3 if self.recipe.is_sharded else self.choose.choice([6, 20, 60]))
            blobs, error = self.read(job, steps if changes > 0 else 10_000)
            if changes <= 0 and not error:
                break
            if self.recipe.is_sharded and error:  # By now the shards may stand in different passes.
                self.slack += 1000 * (self.seen.total() > 12)
            changes -= 1
            self.change(error)
            job = self.adapt(blobs)
        wrong = {x: self.seen[x] for x, (least, most) in self.bounds.items() if not least <= self.seen[x] <= most}
        if len(wrong) > self.slack:
            raise Fault("records repeat or are lost", str(wrong))


def check(seed):
    """Returns what happened to the files, and how each restore went."""
    with ExitStack() as stack:
        run = Run(seed, stack)
        try:
            run.play()
        except Exception as error:
            fault = error if isinstance(error, Fault) else Fault(f"raises {type(error).__name__}", str(error))
            fault.add_note("\n".join([f"history {seed}", *run.story]))
            raise fault from (None if fault is error else error)
        return run.outcomes
