"""Mutation fuzzing of states, wrapped datasets, cache files and saved datasets, with checksums made valid again.

For a long run under a cap on memory and CPU time: python -m tests.state.fuzz ROUNDS [SEED]
"""

import collections
import contextlib
import copy
import ctypes
import functools
import io
import itertools
import json
import logging
import operator
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import unicodedata
import warnings
from pathlib import Path
from unittest import mock

import msgpack
import numpy as np

import ckptds
from ckptds import CheckpointError, Dataset
from ckptds._cli import main as ckptds_command
from ckptds.codec.values import pack_value
from ckptds.kernel.description import all_operators
from ckptds.storage import stored as storage
from ckptds.storage.records import RecordFile
from tests.codec import fuzz as codec_fuzz
from tests.codec.forging import forge, forge_records
from tests.codec.samples import EVERYTHING
from tests.state import hostile
from tests.state.pipelines import FUNCTIONS, adaptable, pipelines, states, wrapped

M_ARENA_MAX = -8
SECONDS = 3
"""The CPU time that one mutant may take."""
READ = 6
"""How many elements are read after a restore."""

SNAPSHOT, STAGES, SWITCHES, DATASET = (2,), (3, 0, 0, 0), (3, 0, 0, 1), (4,)
"""Where these lie in the body of a state."""

HUGE = [msgpack.ExtType(1, number.to_bytes(size, signed=True)) for number, size in [(2**64, 9), (2**500, 64), (-1, 9)]]
VALUES = [np.zeros((2**40, 0)), np.zeros((2**40, 2, 0)), np.int8(3), np.array(2), np.arange(3), 2**200, 10**5000]
VALUES += ["\ud800", {0: 1}, {"a": 1}, (1,), {1, 2}, 1e308, np.float32(1), np.zeros(1, [("\udc00", "u1")])]
VALUES += [hostile.HOLLOW_RECORD, *(collections.namedtuple(name, "a")(1) for name in ("int", "array", "dict"))]
ODD = [
    *codec_fuzz.SIZES,
    -1,
    None,
    None,
    True,
    False,
    0.5,
    float("nan"),
    "",
    "x",
    b"",
    bytes(8),
    [],
    {},
    [None],
    [0, 0],
]
ODD += [*HUGE, *(msgpack.unpackb(pack_value(value)) for value in VALUES)]


class Nested(list):
    """A msgpack document that lies in a bytes field, opened so that mutations reach inside. It has one item."""


def opened(item):
    if type(item) is bytes and len(item) != 8:
        with contextlib.suppress(ValueError, msgpack.UnpackException):
            return Nested([opened(msgpack.unpackb(item))])
    return [opened(each) for each in item] if type(item) is list else item


def closed(item):
    if type(item) is Nested:
        return msgpack.packb(closed(item[0]))
    return [closed(each) for each in item] if type(item) is list else item


def slots(node):
    for key in node if type(node) is dict else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


def mutate(body, donors, rng, focus=()):
    """`focus` is the path to the part of the body that most mutations go to."""
    if rng.random() < 0.1:
        return codec_fuzz.mutate(body, donors, rng)
    root = Nested([opened(msgpack.unpackb(body))])
    donor = opened(msgpack.unpackb(rng.choice(donors)))
    target = root
    if focus and rng.random() < 0.8:
        target, donor = (functools.reduce(operator.getitem, focus, each) for each in (root[0], donor))
    gently = rng.random() < 0.5  # The layout stays sound, so that the mutant gets as far as the cursors.
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(slots(target))
        if gently and (numbers := [(node, key) for node, key in places if type(node[key]) in (int, bool)]):
            change(*rng.choice(numbers), places, [], rng, 0.6 * rng.random())
        elif places:
            change(*rng.choice(places), places, list(slots([donor])), rng, rng.random())
    return closed(root)


def change(parent, key, places, foreign, rng, way):
    old = parent[key]
    if type(old) is int and way < 0.6:
        new = rng.choice([old + 1, old - 1, old + 1, old - 1, old * 2, 0, -old, *rng.sample(codec_fuzz.SIZES, 2)])
        parent[key] = new if -(2**63) <= new < 2**64 and way > 0.05 else rng.choice(HUGE)
    elif type(old) is bool and way < 0.6:
        parent[key] = not old
    elif type(old) is str and old in all_operators() and way < 0.6:
        parent[key] = rng.choice(sorted(all_operators()))
    elif type(old) is Nested and way < 0.6:
        parent[key] = codec_fuzz.mutate(closed(old), [closed(old)], rng)
    elif type(old) is list and old and way < 0.5:
        at = rng.randrange(len(old))
        old[at : at + 1] = rng.choice([[], [old[at], copy.deepcopy(old[at])], [old[at], None]])
        if way < 0.1:
            rng.shuffle(old)
    elif way < 0.8:
        source, name = rng.choice(rng.choice([places, foreign]))
        with contextlib.suppress(IndexError):  # An earlier change has shortened the list.
            parent[key] = copy.deepcopy(source[name])
    else:
        parent[key] = copy.deepcopy(rng.choice(ODD))


def body_of(blob):
    return msgpack.packb(msgpack.unpackb(blob)["body"])


def read_on(iterator):
    """A restored iterator must read on, and give a state that it takes back."""
    for _ in itertools.islice(iterator, READ // 2):
        pass
    iterator.advance(READ // 2)
    blob = iterator.save_state()
    iterator.restore_state(blob)
    assert iterator.save_state() == blob


def describe(blob):
    with contextlib.suppress(CheckpointError):
        json.dumps(ckptds.describe_state(blob), allow_nan=False)


def restore(dataset, blob, adapt=False):
    with iter(dataset) as iterator, iter(dataset) as witness:
        assert iterator.advance(1) == witness.advance(1)
        try:
            iterator.restore_state(blob, adapt=adapt)
        except CheckpointError:
            assert iterator.save_state() == witness.save_state()
            assert repr(next(iterator)) == repr(next(witness))
            assert iterator.save_state() == witness.save_state()
            raise
        try:
            read_on(iterator)
        except (ValueError, TypeError) as error:  # Elements that a state holds by value may be anything.
            if str(error).startswith("assert_cardinality:"):  # Its count has been moved apart from its input's.
                return
            if not (b"bucket_by_sequence_length" in blob and str(error).startswith(("padded_batch:", "bucket_by"))):
                assert not isinstance(error, CheckpointError), "refused only after the restore"
                raise


def is_modest(stage):
    """A dataset may ask for any amount of work, so only those with small arguments are run."""
    numbers = [value for value in stage["arguments"].values() if type(value) in (int, float)]
    small = all(abs(number) <= 64 for number in numbers) and "1099511627776" not in repr(stage["arguments"])
    return small and all(map(is_modest, stage["inputs"]))


# What a pipeline raises when its own arguments, data or files do not suit it, however it was built.
UNSUITED = (ValueError, TypeError, LookupError, OverflowError, OSError, AttributeError)


class Targets:
    """Each public method tries one mutant, and raises a CheckpointError if it is refused."""

    names = ("state", "adapted", "standalone", "merged", "dataset", "cache", "saved", "command")

    def __init__(self, folder):
        self.folder = folder
        self.datasets = pipelines(folder)
        self.wrapped = {name: body_of(blob) for name, blob in wrapped(self.datasets).items()}
        self.states = {name: list(map(body_of, states(each))) for name, each in self.datasets.items()}
        self.whole = {
            name: list(map(body_of, states(self.datasets[name], standalone=True, most=9))) for name in self.wrapped
        }
        self.changed = adaptable(3, 20, 3, (3, 1))
        starts = states(adaptable())
        with confined(folder):
            self.switched = [body_of(blob) for start in starts for blob in states(self.changed, start=start, most=2)]
        ranks = [states(self.datasets["partitioned"].distribute(2, rank)) for rank in range(2)]
        self.ranks = [list(map(body_of, blobs)) for blobs in ranks]
        self.mutant = b""

    def forged(self, kind, bodies, rng, focus=()):
        self.mutant = forge(kind, mutate(rng.choice(bodies), bodies, rng, focus))
        describe(self.mutant)
        return self.mutant

    def state(self, rng):
        name = rng.choice(list(self.states))
        restore(self.datasets[name], self.forged("state", self.states[name], rng, SNAPSHOT), adapt=rng.random() < 0.2)

    def adapted(self, rng):
        bodies = rng.choice([self.switched, self.switched, self.states["adaptable"]])
        blob = self.forged("state", bodies, rng, rng.choice([SNAPSHOT, STAGES, SWITCHES, SWITCHES]))
        if bodies is self.switched and rng.random() < 0.6:
            restore(self.changed, blob)
        else:
            restore(rng.choice([self.changed, self.datasets["adaptable"]]), blob, adapt=True)

    def standalone(self, rng):
        name = rng.choice(list(self.whole))
        blob = self.forged("state", self.whole[name], rng, rng.choice([SNAPSHOT, DATASET]))
        try:
            dataset = msgpack.unpackb(blob)["body"][4]
        except (ValueError, LookupError, TypeError, msgpack.UnpackException):
            dataset = None
        intact = type(dataset) is not bytes or dataset == self.wrapped[name]
        if not intact and not is_modest(ckptds.describe_state(forge("dataset", dataset))["pipeline"]):
            return
        with self.unless_unsuited(not intact or name == "bucket"):
            if rng.random() < 0.3:
                restore(self.datasets[rng.choice([name, "counter"])], blob)
            else:
                with ckptds.resume(blob, functions=FUNCTIONS) as iterator:
                    read_on(iterator)

    def merged(self, rng):
        step = rng.randrange(len(self.ranks[0]))
        dataset, bodies = self.datasets["partitioned"], [rank[step] for rank in self.ranks]
        if rng.random() < 0.3:
            name = rng.choice(list(self.states))
            dataset, bodies = self.datasets[name], [rng.choice(self.states[name])] * 2
        blobs = [self.forged("state", bodies[:1], rng, SNAPSHOT), forge("state", bodies[1])]
        merged = ckptds.merge_states(rng.choice([blobs, blobs[::-1], blobs[:1] * 2]))
        describe(merged)
        split = dataset is self.datasets["partitioned"]
        restore(dataset.distribute(4, rng.randrange(4)) if split else dataset, merged)

    def dataset(self, rng):
        blob = self.forged("dataset", list(self.wrapped.values()), rng)
        try:
            dataset = ckptds.unwrap_dataset(blob, functions=FUNCTIONS)
        except FileNotFoundError:  # A full shuffle measures its files.
            return
        repr(dataset)
        again = ckptds.wrap_dataset(dataset)
        assert ckptds.wrap_dataset(ckptds.unwrap_dataset(again, functions=FUNCTIONS)) == again
        if is_modest(ckptds.describe_state(again)["pipeline"]):
            with self.unless_unsuited(True), iter(dataset) as iterator:
                read_on(iterator)

    def cache(self, rng):
        source = self.datasets[rng.choice(["scan", "indexed", "zip", "sample"])].take(4)
        path = self.folder / "fuzzed"
        path.unlink(missing_ok=True)
        collections.deque(source.cache(path).iterator(), 0)
        with contextlib.closing(RecordFile(path.open("rb"), "cache")) as records:
            self.write_records(path, [records.header, *map(records.read, range(4))], rng)
        with iter(source.cache(path).repeat(2)) as iterator:
            read_on(iterator)

    def saved(self, rng):
        path = self.folder / "fuzzed"
        self.write_records(path, [None, {"x": np.arange(3)}, (1, "a"), [2**70]], rng)
        with iter(Dataset.load(path).shuffle().repeat(3)) as iterator:
            read_on(iterator)

    def command(self, rng):
        name, way = rng.choice(list(self.wrapped)), rng.random()
        kind, bodies = ("state", self.states[name]) if way < 0.6 else ("dataset", [self.wrapped[name]])
        if way > 0.8:
            extras = rng.sample(EVERYTHING, 2)
            sound = forge("state", self.states[name][1])
            kind, bodies = "checkpoint", [pack_value({"step": 1, "state": sound, "extra": extra}) for extra in extras]
        self.mutant = forge(kind, mutate(rng.choice(bodies), bodies, rng))
        paths = [self.folder / "fuzzed", self.folder / "sound"]
        paths[0].write_bytes(self.mutant)
        paths[1].write_bytes(forge(kind, rng.choice(bodies)))
        rng.shuffle(paths)
        output, errors = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            ckptds_command(["inspect", str(self.folder / "fuzzed"), *["--json"] * rng.randrange(2)])
            status = ckptds_command(["diff", *map(str, paths), *["--json"] * rng.randrange(2)])
        written = output.buffer.getvalue().decode() + errors.getvalue()
        assert all(unicodedata.category(character) not in ("Cc", "Cs") for character in set(written) - {"\n"})
        if status == 2:
            assert errors.getvalue().count("\n") == 2, errors.getvalue()
            raise CheckpointError

    def write_records(self, path, values, rng):
        bodies = list(map(pack_value, values))
        at, way = rng.choice([0, rng.randrange(len(bodies))]), rng.random()
        if way < 0.7:
            bodies[at] = mutate(bodies[at], bodies, rng)
        elif way < 0.8:
            bodies[at + 1 :] = rng.choice([[], bodies[1:] * 2])

        def edit(numbers):
            if way >= 0.8:
                numbers[rng.randrange(len(numbers))] = rng.choice([*codec_fuzz.SIZES, *numbers, numbers[0] + 1])
            return numbers

        self.mutant = forge_records(bodies, edit=edit)
        path.write_bytes(self.mutant)

    @contextlib.contextmanager
    def unless_unsuited(self, allowed):
        try:
            yield
        except CheckpointError:
            raise
        except UNSUITED:
            if not allowed:
                raise


class Hang(BaseException):
    pass


def _hang(*_):
    raise Hang(f"over {SECONDS} s of CPU time")


@contextlib.contextmanager
def confined(folder):
    """A mutated path leads nowhere outside `folder`, a mutant's time is capped, and warnings are not failures."""
    local = storage.Local.__init__

    def inside(self, path):
        if not os.path.abspath(path).startswith(f"{folder}/"):
            raise FileNotFoundError(path)
        local(self, path)

    handler = signal.signal(signal.SIGVTALRM, _hang)
    logging.disable(logging.WARNING)
    try:
        with (
            mock.patch.object(storage.Local, "__init__", inside),
            mock.patch("ckptds.storage.remote.Remote.__init__", side_effect=FileNotFoundError),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        logging.disable(logging.NOTSET)


def attempt(targets, target, seed):
    """Say whether the mutant was taken or refused. Any other outcome raises."""
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        getattr(targets, target)(random.Random(seed))
    except CheckpointError:
        return "refused"
    except BaseException as error:
        error.add_note(f"{target}, seed {seed!r}: {targets.mutant[:2000].hex()}")
        raise
    return "taken"


def fuzz(targets, target, rounds, seed):
    with confined(targets.folder):
        return collections.Counter(attempt(targets, target, f"{seed}.{number}") for number in range(rounds))


def cap(memory, seconds):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + memory,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)


def main(rounds, seed=0):
    # Otherwise each thread reserves 72 MiB of address space, for its stack and a heap of its own.
    threading.stack_size(2**20)
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    with tempfile.TemporaryDirectory() as folder:
        targets = Targets(Path(folder))
        cases = hostile.cases()
        cap(2**28, 60 + rounds // 10)
        with confined(targets.folder):
            for name, case in cases.items():
                signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
                with contextlib.suppress(CheckpointError):
                    case()
                    sys.exit(f"taken: {name}")
        for target in targets.names:
            print(target, dict(fuzz(targets, target, rounds, seed)), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
