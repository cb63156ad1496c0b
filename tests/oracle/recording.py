"""Runs on the release: draws pipelines with its own strategies, and writes down their streams and states."""

import inspect
import logging
import math
import pickle
import random
import re
import shutil
import sys
import warnings
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest import mock

import hypothesis
from hypothesis import strategies as st

import ckptds
from ckptds.testing import strategies
from ckptds.testing.strategies import plan
from ckptds.testing.strategies.growing import NAMES
from tests.golden.pipelines import PIPELINES
from tests.oracle import surface
from tests.oracle.cases import END, HORIZON, KINDS, Program, Run, passes_of, shown, stream_of

NUM = "from typing import Any\n" + inspect.getsource(plan.num)


def drawn(choose, **options):
    """The longest of three pipelines. The choices are uniform, since Hypothesis would begin with the smallest."""
    found = []

    @hypothesis.settings(max_examples=1, database=None, deadline=None, suppress_health_check=hypothesis.HealthCheck)
    @hypothesis.given(st.tuples(*[strategies.pipelines(**options)] * 3))
    def collect(pipelines):
        found.extend(pipelines)

    uniform = {
        "int": lambda _, low, high: choose.randint(low, high),
        "flag": lambda _: choose.random() < 0.5,
        "one_of": lambda _, *options: choose.choice(options),
    }
    with mock.patch.multiple(plan.Maker, **uniform):
        collect()
    return max(found, key=lambda each: len(each.expected(12)))


def program_of(pipeline, running=None):
    setup = "".join(f"{line}\n" for line in pipeline._setup)
    definitions = NUM + "import pyarrow.parquet\n" * ("pyarrow" in setup)
    return Program(pipeline.expression(running or strategies.Running()), definitions, setup)


def follow(it, save):
    """The stream from here on, and what `save` gives at each of its positions."""
    stream, states = [], {}
    while len(stream) < HORIZON and END not in stream:
        states[len(stream)] = save()
        stream += stream_of(it, 1)
    return stream, states


def straight(program, folder, epoch=0):
    ds, functions = program.build(folder)
    with ds.iterator(epoch=epoch) as it:
        stream, states = follow(it, it.save_state)
        run = Run(program, folder.name, stream, states, epoch)
        if END in stream:
            states[len(stream)] = it.save_state()
        try:
            it.reset()
            ckptds.resume(first := it.save_state(standalone=True), functions=functions).close()
            run.standalone = follow(it, lambda: it.save_state(standalone=True))[1] if len(first) < 10**6 else {0: first}
        except (ckptds.NotSerializableError, ckptds.MismatchError):
            pass  # Not every dataset can be wrapped.
    return run


def plain(choose, number, folder):
    program = program_of(drawn(choose, including=NAMES[number % len(NAMES)]))
    program.prepare(folder)
    yield straight(program, folder, choose.choice([0, 0, 1, 5]))


def workers(choose, number, folder, executor="thread"):
    pipeline = drawn(choose, including=["map", "interleave", "random_map", "partitioned"][number % 4], max_operators=5)
    then, now = (
        program_of(pipeline, strategies.Running(choose.randint(1, 3), executor, choose.randint(1, 8), choose.random()))
        for _ in range(2)
    )
    then.prepare(folder)
    yield replace(straight(then, folder), program=now, standalone={})


def processes(choose, number, folder):
    return workers(choose, number, folder, "process")


def ranks(choose, number, folder, including="batch"):
    pipeline = drawn(choose, including=including, distributable=True)
    program = program_of(pipeline)
    program.prepare(folder)
    then, now = choose.choice(pipeline.world_sizes[1:]), choose.choice(pipeline.world_sizes)

    def view(size, rank):
        return replace(program, expression=f"{program.expression}.distribute({size}, {rank})")

    runs = [straight(view(then, rank), folder) for rank in range(then)]
    yield choose.choice(runs)
    unmerged = {position: [run.states[position] for run in runs] for position in runs[0].states}
    merged = {position: ckptds.merge_states(blobs) for position, blobs in unmerged.items()}
    later = straight(view(now, choose.randrange(now)), folder)
    yield replace(later, states=merged, unmerged=unmerged, standalone={})


def parts(choose, number, folder):
    return ranks(choose, number, folder, "partitioned")


EDITS = {
    # The operator that a pipeline is drawn with, a place in its code, and what may be written there instead.
    "take": (r"(?<=\.take\()\d+", ["2", "9", "20", "45"]),
    "repeat": (r"(?<=\.repeat\()\d*(?=\))", ["1", "2", "4"]),
    "batch": (r"(?<=\.batch\()\d+", ["2", "3", "7"]),
    "padded_batch": (r"(?<=\.padded_batch\()\d+", ["2", "3", "7"]),
    "rebatch": (r"(?<=\.rebatch\()\d+", ["2", "3", "7"]),
    "sample_from_datasets": (r"\d\.\d(?=[\]}], seed)", ["0.0", "0.5", "4.0"]),
    "shuffle": (plan.PREFETCH, [".filter(lambda *x: num(x) % 7 != 3)", ".map(lambda *x: x[0] if len(x) == 1 else x)"]),
}
NAMED_MIXTURE = r"""\}, \{(?='a': [^}]*\}, seed)"""


def edited(choose, code, name):
    if (
        name == "sample_from_datasets"
        and "'new'" not in code
        and re.search(NAMED_MIXTURE, code)
        and choose.random() < 0.7
    ):
        return re.sub(NAMED_MIXTURE, ", 'new': Dataset.range(500, 509)}, {'new': 1.0, ", code, count=1)
    pattern, texts = EDITS[name]
    if not (places := list(re.finditer(pattern, code))):
        return code
    place = choose.choice(places)
    return code[: place.start()] + choose.choice(texts) + code[place.end() :]


def adapted(choose, number, folder):
    """Up to two changes in a row. Those that the release refuses, or that break the program, give no run."""
    name = list(EDITS)[number % len(EDITS)]
    pipeline = drawn(choose, including=name, distributable=number % 5 == 0)
    code, program = pipeline._plan.code, program_of(pipeline)
    if pipeline.endless:
        code = f"{code}.take(1000)"
    if "cache(folder" in code or (name == "shuffle" and ".repeat()" in code):
        return  # A changed program refuses its old cache, and a filter might leave nothing to repeat.
    view = ".distribute(2, 1)" * bool(pipeline.world_sizes)

    def finished(code):
        return replace(program, expression=re.sub(f"{plan.PREFETCH}|{plan.WORKERS}", "", code) + view)

    program.prepare(folder)
    with finished(code).build(folder)[0].iterator() as it:
        states = follow(it, it.save_state)[1]
    for _ in range(2):
        before, blob = finished(code), states[choose.randrange(min(len(states), choose.choice([6, HORIZON])))]
        now = finished(code := edited(choose, code, name))
        try:
            with now.build(folder)[0].iterator() as it:
                with warnings.catch_warnings(record=True, action="always") as warned:
                    it.restore_state(blob, adapt=True)
                stream, states = follow(it, it.save_state)
                for position, state in states.items():
                    it.restore_state(state)
                    assert stream_of(it, len(stream) - position) == stream[position:]
        except Exception:
            return
        # The release adapts wrongly around shards and parts, and in mixtures within mixtures.
        doubtful = ".shard(" in code or "partitioned" in code or code.count("sample_from_datasets") > 1
        doubtful |= "'new'" in code and "random_map" in code
        alike = not warned and not doubtful
        if now != before:
            yield Run(now, folder.name, stream, states, adapted_from=(before, blob), adapts_alike=alike)


def loader(choose, number, folder):
    program = program_of(drawn(choose, including="shuffle", max_operators=4))
    program = replace(program, expression=f"{program.expression}.take(12)")
    program.prepare(folder)
    running = ckptds.Loader(program.build(folder)[0])
    stream, states = [], {0: running.state_dict()}
    for x in islice(passes_of(running, 3), HORIZON):
        stream.append(shown(x))
        states[len(stream)] = running.state_dict()
    yield Run(program, folder.name, [*stream, END], states)


def answers_for(kind, answers, size, seed):
    if kind in ("names", "integrations"):
        return surface.of(kind)
    files = answers / kind
    shutil.rmtree(files, ignore_errors=True)
    if kind == "golden":
        definitions = "from tests.golden.pipelines import PIPELINES\n"
        return [straight(Program(f"PIPELINES[{name!r}]()", definitions), files / name) for name in PIPELINES]
    make, count = globals()[kind], math.ceil(KINDS[kind] * size)
    return [run for n in range(count) for run in make(random.Random(f"{seed} {kind} {n}"), n, files / str(n))]


def main(answers, size, seed, *kinds):
    assert Path(ckptds.__file__).is_relative_to(Path.cwd()), ckptds.__file__
    warnings.simplefilter("error", ckptds.CheckpointWarning)
    logging.disable()
    Path(answers).mkdir(parents=True, exist_ok=True)
    for kind in kinds:
        if not (path := Path(answers, f"{kind}.pickle")).exists():
            path.write_bytes(pickle.dumps(answers_for(kind, Path(answers), float(size), seed)))


if __name__ == "__main__":
    main(*sys.argv[1:])
