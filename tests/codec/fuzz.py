"""Mutation fuzzing of everything that the codec parses, with checksums made valid again.

For a long run under a cap on memory and CPU time: python -m tests.codec.fuzz ROUNDS [SEED]
"""

import collections
import io
import random
import resource
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import msgpack

from ckptds.codec import decode, encode, packing
from ckptds.codec.tensors import parse_tensor
from ckptds.codec.values import pack_value
from ckptds.errors import CorruptBlobError
from ckptds.state.store import read_checkpoint
from ckptds.storage.records import RecordFile
from tests.codec.forging import forge, forge_records, tag
from tests.codec.samples import ARRAYS, EVERYTHING

SIZES = [0, 1, 2, 7, 8, 255, 2**16, 2**27, 2**31 - 1, 2**31, 2**32, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
DTYPES = ["|O", "O", "|O8", "|S0", "|V0", "<U0", "<U1073741824", "|V2147483647", "<M8[0s]", "<m8[9999999999as]", "T"]
ODD = [
    *(*SIZES, *DTYPES, -1, -(2**63), None, True, 0.5, float("nan"), "", "q", "../a", "class", b"", bytes(8), [], {}),
    *([size] for size in SIZES),
    *({"base": base, "shape": [size]} for base in ("|O", "|V0", "<f8") for size in (0, 2**27, 2**31 - 1)),
    *map(tag, range(24)),
    msgpack.ExtType(22, b"chunk"),
    msgpack.Timestamp(1),
]


def object_record(itemsize, field="|O"):
    return {"fields": [["o", field, 0]], "itemsize": itemsize, "aligned": False, "record": False}


def hostile_bodies():
    """Yield, by name, bodies that are each built to get one thing past the decoder."""
    one_object = [tag(11), "|O", [1], [None]]
    trees = {
        "objects from bytes": [tag(11), "|O", [1], b"A" * 8],
        "object field from bytes": [tag(11), object_record(8), [1], b"A" * 8],
        "object subarray from bytes": [tag(11), object_record(8, {"base": "|O", "shape": [1]}), [1], b"A" * 8],
        "object scalar from bytes": [tag(12), object_record(8), b"A" * 8],
        "objects from a chunk": [tag(21), msgpack.ExtType(22, b"A" * 8), [tag(11), "|O", [1], 1]],
        "strings from bytes": [tag(11), {"coerce": True}, [1], b"A" * 16],
        "huge shape": [tag(11), "<f8", [2**40], b""],
        "huge shape of strings": [tag(11), "<U1", [2**40], b""],
        "huge shape of objects": [tag(11), "|O", [2**40], []],
        "huge shape of records": [tag(11), object_record(8), [2**40], [one_object]],
        "huge shape of nothing": [tag(11), "|V0", [2**60], b""],
        "huge padding": [tag(11), object_record(2**31 - 8), [1], [one_object]],
        "endless empty objects": [tag(11), object_record(0, {"base": "|O", "shape": [0]}), [2**60], []],
        "negative size": [tag(11), "|u1", [-1], b"a"],
        "zero time unit": [tag(11), "<M8[0s]", [1], bytes(8)],
        "no such code point": [tag(11), "<U1", [1], b"\xff" * 4],
        "code as a field name": [tag(6), "T", ["a=print(1)"], 1],
        "code as a type name": [tag(6), "T;print(1)", ["a"], 1],
        "zone as a path": [tag(17), 0, 0, 0, 0, 0, "../../x"],
        "colliding keys": [tag(4), *([tag(7), (n * (2**61 - 1)).to_bytes(11)] for n in range(30_000))],
        "hidden method": [tag(3), {"items": 1}],
        "repeated key": [tag(2), 1, 1, 1, 2],
        "loose tag": [1, tag(1)],
        "unused chunk": [tag(21), msgpack.ExtType(22, b"A"), 1],
    }
    yield from ((name, msgpack.packb(tree)) for name, tree in trees.items())
    yield "deep lists", b"\x91" * 10**6 + b"\1"
    yield "lists that claim the whole input", (b"\xdd" + (10**6).to_bytes(4)) * 1000 + bytes(10**6)
    yield "endless chunks", b"\xdd\xff\xff\xff\xff\xc7\0\x15" + b"\xc9\0\0\0\0\x16" * 10
    yield "two values", b"\1\1"
    yield "nothing", b""


def seeds(values):
    with mock.patch.multiple(packing, INLINE_SIZE=3, CHUNK_SIZE=16):
        chunked = [pack_value(value) for value in values]
    return list(dict.fromkeys(chunked + [pack_value(value) for value in values]))


def mutate(body, donors, rng):
    if rng.random() < 0.5:
        root = [msgpack.unpackb(body)]
        for _ in range(rng.randint(1, 2)):
            parent, key = rng.choice(list(slots(root)))
            donor, donor_key = rng.choice(list(slots([msgpack.unpackb(rng.choice(donors))])))
            parent[key] = msgpack.unpackb(msgpack.packb(rng.choice(ODD))) if rng.random() < 0.6 else donor[donor_key]
        return msgpack.packb(root[0])
    data = bytearray(body)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
        spliced = rng.choice(donors)[rng.randrange(8) :][: rng.randrange(20)]
        data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.choice([flipped, flipped, rng.randbytes(1), b"", spliced])
    return bytes(data)


def slots(node):
    for key in node if type(node) is dict else range(len(node)) if type(node) is list else ():
        yield node, key
        yield from slots(node[key])


def open_value(body, rng, folder):
    return decode(forge("value", body))


def open_tensor(body, rng, folder):
    return parse_tensor(forge("tensor", body))


def open_records(body, rng, folder):
    def edit(numbers):
        if rng.random() < 0.3:
            numbers[rng.randrange(len(numbers))] = rng.choice([*SIZES, *numbers])
        return numbers

    records = RecordFile(io.BytesIO(forge_records(rng.sample([body, b"\1", b"\2"], 3), edit=edit)), "fuzzed")
    return [records.header, *map(records.read, range(len(records)))]


def open_checkpoint(body, rng, folder):
    path = folder / "fuzzed.ckpt"
    path.write_bytes(forge("checkpoint", body))
    try:
        with open(path, "rb") as file:
            return read_checkpoint(file, path)
    finally:
        path.unlink()


TARGETS = {
    "value": (open_value, EVERYTHING),
    "tensor": (open_tensor, ARRAYS),
    "records": (open_records, EVERYTHING),
    "checkpoint": (open_checkpoint, [{"step": 1, "state": b"s", "extra": value} for value in EVERYTHING]),
}


def fuzz(target, rounds, seed, folder):
    """Return how many mutants were taken and refused. Any other outcome raises."""
    open_body, values = TARGETS[target]
    bodies, rng, outcomes = seeds(values), random.Random(seed), collections.Counter()
    for _ in range(rounds):
        body = mutate(rng.choice(bodies), bodies, rng)
        started = time.process_time()
        try:
            try:
                value = open_body(body, rng, folder)
            except CorruptBlobError:
                outcomes["refused"] += 1
            else:
                blob = encode(value)  # What is taken must be a sound value, which comes back like any other.
                assert encode(decode(blob)) == blob
                outcomes["taken"] += 1
            assert time.process_time() - started < 2
        except BaseException as error:
            error.add_note(f"{target} body: {body.hex()}")
            raise
    return outcomes


def main(rounds, seed=0):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20 + rounds // 200,) * 2)
    for name, body in hostile_bodies():
        try:
            decode(forge("value", body))
        except CorruptBlobError:
            continue
        sys.exit(f"taken: {name}")
    with tempfile.TemporaryDirectory() as folder:
        for target in TARGETS:
            print(target, dict(fuzz(target, rounds, seed, Path(folder))))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
