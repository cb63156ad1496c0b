"""What the golden files were made from. A pipeline here may never change, though more may be added."""

import collections
import random
import types
from collections import Counter, namedtuple
from pathlib import Path

import numpy as np

import ckptds
from ckptds import Dataset

FOLDER = Path(__file__).parent / "v1"
DATA = FOLDER / "data"
NEWEST = FOLDER.with_name("v2")  # Where new files go, and the data of new pipelines: NEWEST / "data".
INDEXES = NEWEST / "indexes"

Pair = namedtuple("Pair", "x y")
SCALE = 3


def triple(x):
    return x * SCALE


def odd(x):
    return x % 2 == 1


def tokens(x):
    return np.arange(x % 7, dtype=np.int32) + x


def raw_draw(x, rng):
    return x, int(rng.bit_generator.random_raw())


def global_draw(x):
    return x, random.getrandbits(16), int(np.random.randint(1000))


def growing(epoch):
    return Dataset.range(3 + epoch).shuffle()


def running_total(state, x):
    return {"total": state["total"] + x}, state["total"]


def letters():
    yield from "abcdefghijkl"


def lines_as_bytes(file, offset):
    for line in file:
        yield line, file.tell()


def part(i):
    return Dataset.range(100 * i, 100 * i + 9).shuffle(3).repeat().batch(2)


def shards(exclude):
    sources = [
        ckptds.read_lines(DATA / "*.txt", exclude=exclude),
        ckptds.read_lines(DATA / "*.txt", exclude=exclude, index=INDEXES / "lines.index").shuffle(),
        Dataset.list_files(DATA / "*.txt", exclude=exclude).interleave(ckptds.read_lines, 2),
    ]
    return Dataset.sample_from_datasets(sources).shuffle(3).repeat(2)


def mixture(**weights):
    sources = {"a": Dataset.range(40), "b": Dataset.range(100, 140), "c": Dataset.range(200, 240)}
    return Dataset.sample_from_datasets({name: sources[name] for name in weights}, weights, seed=5).shuffle(6)


R = Dataset.range(40)

PIPELINES = {
    "range": lambda: Dataset.range(50, 3, -4),
    "counter": lambda: Dataset.counter(2**70, 3),
    "from_tensors": lambda: Dataset.from_tensors({"x": np.eye(2)}).repeat(9),
    "from_tensor_slices": lambda: Dataset.from_tensor_slices(Pair(np.arange(24).reshape(12, 2), list("abcdefghijkl"))),
    "sampled_array": lambda: Dataset.from_tensor_slices(np.arange(3_000_000, dtype="<i8")),
    "from_sequence": lambda: Dataset.from_sequence([None, 1, "a", b"b", 2.5, [1], (2,), {"k": 3}]),
    "from_generator": lambda: Dataset.from_generator(letters, identity=("v", 1)),
    "from_stateful": lambda: Dataset.from_stateful(lambda: R.shuffle(3).iterator()),
    "seeded_map": lambda: R.map(global_draw, seed=4),
    "batch_by_size": lambda: R.map(tokens).batch_by_size(len, 12, buffer_size=16, seed=2),
    "measured_mixture": lambda: Dataset.sample_from_datasets(
        {"a": R.map(tokens), "b": R.skip(7).map(tokens)},
        {"a": 1, "b": 3},
        1,
        measure=len,
        schedule={40: {"a": 2, "b": 1}},
    ).shuffle(3),
    "by_epoch": lambda: Dataset.by_epoch(growing).repeat(),
    "split": lambda: R.split([0.7, 0.3], seed=2)[0],
    "stream_split": lambda: R.filter(odd).split([0.3, 0.7], seed=2)[1],
    "assert_cardinality": lambda: R.filter(odd).assert_cardinality(20),
    "list_files": lambda: Dataset.list_files(DATA / "*.txt", shuffle=True).map(lambda path: Path(path).name).repeat(),
    "load": lambda: Dataset.load(DATA / "saved.ckptds"),
    "read_lines": lambda: ckptds.read_lines(DATA / "*.txt"),
    "read_jsonl": lambda: ckptds.read_jsonl(DATA / "rows.jsonl.gz"),
    "read_csv": lambda: ckptds.read_csv(DATA / "rows.csv", types={"id": int}),
    "read_parquet": lambda: ckptds.read_parquet(DATA / "rows.parquet"),
    "read_tfrecord": lambda: ckptds.read_tfrecord(DATA / "rows.tfrecord"),
    "read_tar": lambda: ckptds.read_tar(DATA / "rows.tar"),
    "read_tokens": lambda: ckptds.read_tokens(DATA / "tokens.npy", 4),
    "read_json": lambda: ckptds.read_json(NEWEST / "data" / "rows.json"),
    "read_records": lambda: ckptds.read_records(DATA / "*.txt", lines_as_bytes),
    "read_documents": lambda: ckptds.read_tokens(NEWEST / "data" / "documents.bin", None),
    "headerless_csv": lambda: ckptds.read_csv(DATA / "*.txt", column_names=["name"], quoting=False),
    "skipped_records": lambda: ckptds.read_jsonl(NEWEST / "data" / "bad.jsonl", on_error="skip").shuffle(2),
    "lines_by_index": lambda: ckptds.read_lines(DATA / "*.txt", index=INDEXES / "lines.index").shuffle(),
    "jsonl_by_index": lambda: ckptds.read_jsonl(DATA / "rows.jsonl.gz", index=INDEXES / "jsonl.index"),
    "csv_by_index": lambda: ckptds.read_csv(DATA / "rows.csv", index=INDEXES / "csv.index").shuffle(),
    "tfrecord_by_index": lambda: ckptds.read_tfrecord(DATA / "rows.tfrecord", index=INDEXES / "tfrecord.index"),
    "tar_by_index": lambda: ckptds.read_tar(NEWEST / "data" / "unsorted.tar", index=INDEXES / "tar.index").shuffle(),
    "records_by_index": lambda: ckptds.read_records(DATA / "*.txt", lines_as_bytes, index=INDEXES / "records.index"),
    "parquet_by_index": lambda: ckptds.read_parquet(DATA / "rows.parquet", index=True).shuffle(),
    "skipped_by_index": lambda: ckptds.read_jsonl(
        NEWEST / "data" / "bad.jsonl", index=INDEXES / "skipped.index", on_error="skip"
    ).shuffle(),
    "map_filter": lambda: R.map(triple, 2).filter(odd).map(lambda x: [y + 1 for y in (x, 2)]).prefetch(2),
    "random_map": lambda: Dataset.range(9).shard(2, 1).random_map(raw_draw, seed=4).repeat(),
    "inner_random_map": lambda: R.flat_map(lambda _: Dataset.range(3).random_map(raw_draw, seed=4)),
    "enumerate_skip_take": lambda: R.enumerate(7).skip(2).take(11),
    "scan": lambda: R.scan({"total": 0}, running_total),
    "unique": lambda: R.map(lambda x: (x * x % 23, "pair") if x % 2 else x // 4).unique().shuffle(2),
    "take_while": lambda: R.take_while(lambda x: x < 13),
    "ignore_errors": lambda: R.map(lambda x: 60 // (x % 3)).ignore_errors(log_warning=False),
    "full_shuffle": lambda: Dataset.range(7).shuffle(seed=1).repeat(2).repeat(2),
    "large_shuffle": lambda: Dataset.range(10**12).shuffle(seed=2).batch(2),
    "buffer_shuffle": lambda: Dataset.range(21).shuffle(2, seed=3).repeat(),
    "draining_shuffle": lambda: Dataset.range(12).shuffle(10, seed=3),
    "large_buffer": lambda: Dataset.counter().shuffle(10_000, seed=3),
    "padded_batch": lambda: R.map(tokens).padded_batch(3, [None], -1),
    "unbatch": lambda: R.batch(3).unbatch(),
    "rebatch": lambda: R.batch(7).rebatch(2),
    "window": lambda: R.window(3, 2, 2).map(list),
    "group_by_window": lambda: R.group_by_window(lambda x: x % 3, lambda _, window: window, 3),
    "bucket_by_sequence_length": lambda: R.map(tokens).bucket_by_sequence_length(len, [3], [2, 3]),
    "pack_concat": lambda: R.shuffle(4).map(tokens).pack(5, segments=True),
    "pack_fit": lambda: Dataset.range(400).map(tokens).pack(8, mode="fit").skip(55),
    "zip": lambda: Dataset.zip({"b": R, "a": (R.skip(1), Dataset.counter())}),
    "concatenate": lambda: Dataset.range(3).concatenate(R).concatenate(R),
    "interleave": lambda: Dataset.list_files(DATA / "*.txt").interleave(ckptds.read_lines, 2, 2).shuffle(2),
    "choose_from_datasets": lambda: Dataset.choose_from_datasets([R, R.map(triple)], R.map(lambda x: x * x % 3)),
    "sample_from_datasets": lambda: Dataset.sample_from_datasets([Dataset.range(2), R.map(triple), R], [5, 1, 0.3]),
    "partitioned": lambda: Dataset.partitioned(part, 4),
    "distribute": lambda: R.map(triple).batch(4).distribute(2, 1),
    "cache": lambda: R.map(triple).cache(),
}

WRAPPED_FUNCTIONS = [triple, odd]


def wrapped():
    arrays = Dataset.from_tensor_slices(np.arange(30, dtype="<i4"))
    return Dataset.zip(arrays.shuffle(seed=1).map(triple, 2).filter(odd), R.shuffle(4)).batch(2).prefetch(1)


def cached(path):
    return R.map(triple).cache(path)


def values():
    return {
        "plain": [None, True, -(2**100), -0.0, 1j, "é\ud800", b"\0", bytearray(b"a"), {(1, 2): {3}}, Pair(1, (2,))],
        "scalars": [np.float16(1.5), np.uint64(2**63), np.bool_(True), np.datetime64("2020-01-02"), np.str_("s")],
    }


def named(number):
    """Objects for a checkpoint. They differ with `number`."""
    import jax
    import torch

    model = torch.nn.Conv2d(2, 1, 2, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    torch.nn.utils.vector_to_parameters(torch.arange(9, dtype=torch.bfloat16) + number, model.parameters())
    data = iter(R)
    data.advance(number)
    tree = {"w": jax.numpy.full(2, number + 0.5), "key": jax.random.key(number), "path": Path(f"a/{number}")}
    return {"data": data, "model": model, "tree": tree, "counts": Counter(a=number)}


def tensors():
    numbers = {name: np.arange(6).reshape(2, 3).astype(name) for name in ("<f2", "<f4", ">f8", "<i8", "u1", "<c8", "?")}
    return [
        *numbers.values(),
        np.array(1 + 2j),
        np.zeros((0, 3), "<i2"),
        np.array(["a", "bç"]),
        np.array([b"a", None, 1], object),
        np.array([(1, [2.5, 3])], [("a", "u1"), ("b", "<f4", 2)]),
        np.arange(3).astype("<m8[ms]"),
        (np.arange(70_000) % 3).astype("u1"),
    ]


class _Jittered:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + random.random()


def data_loader(seed):
    from ckptds.integrations.torch import DataLoader

    return DataLoader(_Jittered(), 3, shuffle=True, collate_fn=list, seed=seed)


class _Rotating:
    """A sampler with each kind of memory."""

    def __init__(self):
        self.queue, self.counts = collections.deque(range(6)), collections.defaultdict(lambda: 1)
        self.helper = types.SimpleNamespace(rng=random.Random(0))

    def __iter__(self):
        self.queue.rotate(self.counts["turns"])
        self.counts["turns"] += 1 + self.helper.rng.getrandbits(2)
        return iter(list(self.queue))


def remembering_loader():
    from ckptds.integrations.torch import DataLoader

    return DataLoader(range(6), 3, sampler=_Rotating(), collate_fn=list, seed=0)
