"""JSONL shards interleaved, shuffled, tokenised, packed and batched, as for a language model."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

import ckptds
from benchmarks import data
from benchmarks.settings import Settings
from benchmarks.timing import require
from benchmarks.workloads.base import Contender, Workload, alone, tuned

ROW, BATCH = 1024, 8
_SOME, _MANY = 32, 256
"""Each library is much faster when one call tokenises several documents: some for ckptds, many for its peers."""


class Corpus(NamedTuple):
    paths: list[str]
    buffer_size: int


def prepare(settings: Settings, count: int) -> Corpus:
    each = max(count // data.SHARDS, 25)
    return Corpus(data.shards(settings.folder, data.SHARDS, each, data.write_jsonl), each * data.SHARDS // 10)


def _tokens(text: str) -> Any:
    return np.frombuffer(text.encode(), np.uint8).astype(np.int32)


def tokenize(line: str) -> Any:
    return _tokens(json.loads(line)["text"])


def _rows(tokens: Any) -> Any:
    short = -len(tokens) % ROW
    return (np.pad(tokens, (0, short)) if short else tokens).reshape(-1, ROW)


def _shuffled_lines(corpus: Corpus, seed: int) -> Iterator[str]:
    rng, size = np.random.default_rng(seed), corpus.buffer_size
    slots = itertools.chain.from_iterable(rng.integers(0, size, 4096).tolist() for _ in itertools.count())
    with ExitStack() as stack:
        files = [stack.enter_context(open(path, encoding="utf-8")) for path in corpus.paths]
        lines = itertools.chain.from_iterable(zip(*files, strict=True))
        buffer = list(itertools.islice(lines, size))
        for line, slot in zip(lines, slots, strict=False):
            yield buffer[slot]
            buffer[slot] = line
    yield from map(buffer.__getitem__, rng.permutation(size).tolist())


def limit(corpus: Corpus, seed: int) -> Iterator[Any]:
    held, count, full = [], 0, BATCH * ROW
    for tokens in map(tokenize, _shuffled_lines(corpus, seed)):
        held.append(tokens)
        count += len(tokens)
        while count >= full:
            joined = np.concatenate(held)
            yield joined[:full].reshape(BATCH, ROW)
            held, count = [joined[full:]], count - full
    if count:
        yield _rows(np.concatenate(held))


def _shuffled(corpus: Corpus, seed: int, reader: Any) -> ckptds.Dataset:
    return (
        ckptds.Dataset.list_files(corpus.paths).interleave(reader, data.SHARDS).shuffle(corpus.buffer_size, seed=seed)
    )


def ours(corpus: Corpus, seed: int) -> Iterable[Any]:
    def tokenize_many(documents: list[Any]) -> Any:
        return _tokens("".join([document["text"] for document in documents]))

    return _shuffled(corpus, seed, ckptds.read_jsonl).batch(_SOME, collate=tokenize_many).pack(ROW).batch(BATCH)


def ours_by_line(corpus: Corpus, seed: int) -> Iterable[Any]:
    return _shuffled(corpus, seed, ckptds.read_lines).map(tokenize).pack(ROW).batch(BATCH)


def tf_data(corpus: Corpus, seed: int) -> Any:
    import tensorflow as tf

    def tokenize_many(lines: Any) -> Any:
        texts = tf.strings.regex_replace(lines, r'^.*?"text": "|"}$', "")
        return tf.cast(tf.io.decode_raw(tf.strings.reduce_join(texts), tf.uint8), tf.int32)

    lines = tf.data.Dataset.from_tensor_slices(corpus.paths).interleave(tf.data.TextLineDataset, data.SHARDS)
    tokens = lines.shuffle(corpus.buffer_size, seed=seed).batch(_MANY).map(tokenize_many)
    return tuned(tokens.rebatch(ROW).padded_batch(BATCH, [ROW]))


def grain(corpus: Corpus, seed: int) -> Any:
    import grain

    class LineIterator(grain.DatasetIterator):  # type: ignore[misc]
        def __init__(self, path: str) -> None:
            super().__init__()
            self.file, self.offset = open(path, "rb"), 0  # noqa: SIM115

        def __next__(self) -> str:
            line = next(self.file)
            self.offset += len(line)
            return line.decode()

        def get_state(self) -> dict[str, int]:
            return {"offset": self.offset}

        def set_state(self, state: dict[str, int]) -> None:
            self.offset = self.file.seek(state["offset"])

    class Lines(grain.IterDataset):  # type: ignore[misc]
        def __init__(self, path: str) -> None:
            super().__init__()
            self.path = path

        def __iter__(self) -> LineIterator:
            return LineIterator(self.path)

    def tokenize_many(lines: list[str]) -> Any:
        return _tokens("".join(json.loads(line)["text"] for line in lines))

    # Equal weights take turns. On shards of equal length that is InterleaveIterDataset without its threads, and faster.
    lines = grain.IterDataset.mix([Lines(path) for path in corpus.paths])
    shuffled = grain.experimental.WindowShuffleIterDataset(lines, window_size=corpus.buffer_size, seed=seed)
    tokens = shuffled.batch(_MANY, batch_fn=list).map(tokenize_many)
    return grain.experimental.RebatchIterDataset(tokens, BATCH * ROW).map(_rows)


def packed_stream(corpus: Corpus, seed: int) -> Any:
    """The pipeline of Hugging Face datasets up to its rows. This object has the state; its iterator does not."""
    from datasets import load_dataset

    def pack(texts: list[str]) -> dict[str, Any]:
        return {"tokens": list(_rows(_tokens("".join(texts))))}

    ds = load_dataset("json", data_files=corpus.paths, split="train", streaming=True)
    ds = ds.shuffle(seed, buffer_size=corpus.buffer_size)
    return ds.map(pack, input_columns="text", batched=True, remove_columns=["id", "text"])


def stream_batches(stream: Any) -> Iterator[Any]:
    return (np.array(batch["tokens"]) for batch in stream.iter(BATCH))


def datasets(corpus: Corpus, seed: int) -> Iterable[Any]:
    return stream_batches(packed_stream(corpus, seed))


def _checksum(tokens: Any) -> tuple[int, int]:
    """Padding is 0, and counts for nothing."""
    return int(np.count_nonzero(tokens)), int((tokens.astype(np.int64) ** 3).sum())


def tally(batch: Any) -> tuple[int, int]:
    rows = np.asarray(batch)
    require(rows.dtype == np.int32 and rows.shape[1:] == (ROW,) and len(rows) <= BATCH, f"a batch is {rows.shape}")
    return _checksum(rows)


@functools.cache
def _checksum_of_file(path: str) -> tuple[int, int]:
    with open(path, encoding="utf-8") as file:
        return _checksum(_tokens("".join(json.loads(line)["text"] for line in file)))


def expected(corpus: Corpus) -> tuple[int, int]:
    sums = list(map(_checksum_of_file, corpus.paths))
    return sum(count for count, _ in sums), sum(checksum for _, checksum in sums)


WORKLOAD = Workload(
    name="Text",
    size=100_000,
    prepare=prepare,
    limit=limit,
    contenders={
        "ckptds": Contender(ours),
        "tf.data": Contender(tf_data),
        "Grain": Contender(grain),
        "torchdata": Contender(None),
        "datasets": Contender(datasets),
    },
    unit="tokens",
    tally=tally,
    expected=expected,
    shuffles=True,
    slack=0.001,
    target=0.95,
    rival="datasets",
    notes=(
        "Each library tokenises several documents in one call, and ckptds and datasets parse with their own JSON "
        "readers, so they can pass the limit. torchdata has no line reader, stream shuffle or packer. Grain has no "
        "line reader, so one is written for it. tf.data has no parser for plain JSON, and cuts the text out with a "
        "regular expression. datasets has no packer, and pads a row after every 1,000 documents."
    ),
)

LINES = dataclasses.replace(
    WORKLOAD,
    name="Lines",
    contenders=alone(ours_by_line),
    target=None,
    rival="",
    notes="Text with the limit's own map, one line at a time, so that all of the gap is overhead. No peer is run.",
)
