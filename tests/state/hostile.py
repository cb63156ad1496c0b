"""Blobs that are each built to make reading them costly, or to get one thing past it. Their checksums are valid."""

from collections import OrderedDict, namedtuple
from functools import partial

import msgpack
import numpy as np

import ckptds
from ckptds import Dataset
from ckptds.codec.values import pack_value, unpack_value
from tests.codec.forging import forge
from tests.state.pipelines import FUNCTIONS, inner, part

HOLLOW = np.zeros((2**40, 2, 0))
"""It has no bytes, and no end for whoever iterates over it."""
HOLLOW_RECORD = np.zeros(1, [("a", "u1", (2**30, 0)), ("b", "u1")])
"""numpy would print each of its billion rows."""
RANGE = ["range", {"start": 0, "step": 1, "dtype": None, "stop": 20}, {}, []]
MAP, FLAT_MAP, PARTITIONED = ["map", {}, {}, [None]], ["flat_map", {}, {}, [None]], ["partitioned", {}, {}, []]
NOTHING_HELD = [0, False, None, b"\x90", None]
GREEDY = (b"\xdd" + (10**6).to_bytes(4)) * 1000 + bytes(10**6)
"""A thousand nested arrays, each of which claims a million items."""


def state(snapshot, *scopes, position=1, dataset=None):
    """`snapshot` is packed unless it is bytes, and so is each scope, from a list of its stages."""
    packed = [scope if type(scope) is bytes else pack_value([scope, []]) for scope in scopes]
    snapshot = snapshot if type(snapshot) is bytes else msgpack.packb(snapshot)
    return forge("state", msgpack.packb([0, position, snapshot, packed, dataset]))


def fields(dataset, position):
    """The snapshot and the scopes of a real state."""
    with iter(dataset) as iterator:
        iterator.advance(position)
        _, _, snapshot, scopes, _ = msgpack.unpackb(iterator.save_state())["body"]
    return msgpack.unpackb(snapshot), *scopes


def wrapped(*stages):
    return forge("dataset", pack_value(list(stages)))


def rewrapped(dataset, **changes):
    """With other arguments for the last stage."""
    *stages, last = unpack_value(msgpack.packb(msgpack.unpackb(ckptds.wrap_dataset(dataset))["body"]))
    return wrapped(*stages, [last[0], last[1] | changes, *last[2:]])


def within_itself(depth, scope=0):
    """The packed snapshot of a flat_map whose inner dataset is that scope again, `depth` times over."""
    return bytes([0x94, 0, 0, 0x91, 0x93, 0, scope]) * depth + b"\xc0" + msgpack.packb(NOTHING_HELD) * depth


def parts_within_parts(depth):
    return bytes([0x92, 0, 0x92, 1, 0x91, 0x93, 0, 0]) * depth + b"\xc0"


def nested_sets(depth):
    value = frozenset()
    for _ in range(depth):
        value = frozenset({value, 0})
    return value


def shared_by_parts(count, stages):
    return state([1, [count, [[number, 1, None] for number in range(count)]]], [PARTITIONED], stages)


def restore(dataset, blob, **options):
    with iter(dataset) as iterator:
        iterator.restore_state(blob, **options)


def with_range(**arguments):
    return [RANGE[0], RANGE[1] | arguments, {}, []]


def cases():
    """Calls by name, each of which must raise a CheckpointError, and soon."""
    describe, unwrap = ckptds.describe_state, partial(ckptds.unwrap_dataset, functions=FUNCTIONS)
    numbers = partial(restore, Dataset.range(20))
    windows, cycle = Dataset.counter().window(2, 1), Dataset.counter().interleave(inner, 2)
    batches, parts = Dataset.range(20).batch(2), Dataset.partitioned(part, 2)
    marks = msgpack.packb([[2 * number, 2 * number] for number in range(100_000)])
    turn, taken, (slot, _), held = fields(cycle, 1)[0]
    batch_stages = unpack_value(fields(batches, 1)[1])[0]
    wide = [*[RANGE] * 2000, ["zip", {}, {}, list(range(2000))]]
    file_source = ["load", {"paths": {"found": ["a"]}}, {}, []]

    def switched(*switches):
        return state([2, 2], pack_value([batch_stages, list(switches)]))

    def merge(blob):
        return ckptds.merge_states([blob, blob])

    found = {
        "a body of greedy arrays": (describe, forge("state", GREEDY)),
        "a snapshot of greedy arrays": (numbers, state(GREEDY, [RANGE])),
        "marks of greedy arrays": (describe, state([0, 0, [], [0, False, None, GREEDY, None]], [RANGE, FLAT_MAP])),
        "a deep snapshot": (numbers, state(b"\x91" * 10**6 + b"\1", [RANGE])),
        "a count of 65 bytes": (describe, state(msgpack.ExtType(1, b"\1" * 65), [RANGE])),
        "a chain of 129 stages": (describe, state(1, [RANGE, *[MAP] * 128])),
        "a scope within itself": (describe, state(within_itself(200), [RANGE, FLAT_MAP])),
        "long scopes within themselves": (describe, state(within_itself(100), [RANGE, FLAT_MAP, *[MAP] * 126])),
        "parts within parts": (merge, state(parts_within_parts(200), [PARTITIONED])),
        "many parts that share a wide scope": (describe, shared_by_parts(20_000, wide)),
        "many parts that share a long argument": (describe, shared_by_parts(20_000, [with_range(stop="x" * 10**5)])),
        "2**60 parts to merge": (merge, state([1, [2**60, []]], [PARTITIONED])),
        "2**60 parts to restore": (partial(restore, parts), state([1, [2**60, []]], fields(parts, 1)[1])),
        "a window with a long trail of marks": (
            partial(restore, windows),
            state([0, [200_000, False, None, marks, 200_000]], fields(windows, 1)[1]),
        ),
        "one inner dataset in two slots": (
            partial(restore, cycle),
            state([turn, taken, [slot, slot], held], *fields(cycle, 1)[1:]),
        ),
        "nested sets as an argument": (numbers, state(1, [with_range(stop=nested_sets(190))])),
        "a hollow record as an argument": (numbers, state(1, [with_range(stop=OrderedDict(a=HOLLOW_RECORD[0]))])),
        "a million empty items as an argument": (numbers, state(1, [with_range(stop=np.zeros((2,) * 20, "V0"))])),
        "a hollow record as a batch size": (
            partial(restore, batches),
            switched([[], [[(0, 9), HOLLOW_RECORD, False]]]),
        ),
        "a named tuple that is called array": (numbers, state(1, [with_range(stop=namedtuple("array", "a")(1))])),
        "hollow stages": (describe, state(1, pack_value([HOLLOW, []]))),
        "hollow inputs": (describe, state(1, [[*RANGE[:3], HOLLOW]])),
        "hollow functions": (describe, state(1, [[*RANGE[:2], HOLLOW, []]])),
        "a hollow fingerprint": (describe, state(1, [[*RANGE[:2], {"f": HOLLOW}, []]])),
        "hollow switches": (describe, state(1, pack_value([[RANGE], HOLLOW]))),
        "a hollow path": (partial(restore, batches), switched([HOLLOW, []])),
        "a hollow boundary": (partial(restore, batches), switched([[], [[HOLLOW, 1, False]]])),
        "a batch size that was 0": (partial(restore, batches), switched([[], [[(0, 9), 0, False]]])),
        "a dataset of greedy arrays": (unwrap, forge("dataset", GREEDY)),
        "a hollow dataset": (unwrap, forge("dataset", pack_value(HOLLOW))),
        "a dataset of 129 stages": (unwrap, wrapped(RANGE, *[["unbatch", {}, {}, [None]]] * 128)),
        "a range of huge numbers": (
            unwrap,
            wrapped(with_range(stop=1 << 2**23, step=(1 << 2**22) - 1), ["cache", {}, {}, [None]]),
        ),
        "a glob in place of files": (unwrap, wrapped(["load", {"paths": "*"}, {}, []])),
        "a file cache": (unwrap, wrapped(file_source, ["cache", {"filename": "b"}, {}, [None]])),
        "hollow columns": (
            unwrap,
            wrapped(["read_parquet", file_source[1] | {"max_record_bytes": 1, "columns": HOLLOW}, {}, []]),
        ),
        "a list that pads out to a huge array": (
            unwrap,
            wrapped(["from_tensor_slices", {"tensors": {"a": ["x" * 10**5, *[1] * 10**5], "b": [1]}}, {}, []]),
        ),
        "a list of hollow arrays": (unwrap, wrapped(["from_tensor_slices", {"tensors": ([HOLLOW] * 2, [1])}, {}, []])),
        "hollow padded shapes": (unwrap, rewrapped(Dataset.range(1).padded_batch(1), padded_shapes=HOLLOW)),
        "hollow padded shapes in a dict": (
            unwrap,
            rewrapped(Dataset.range(1).padded_batch(1), padded_shapes={"a": HOLLOW}),
        ),
    }
    return {name: partial(*case) for name, case in found.items()}
