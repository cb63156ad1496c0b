"""A user's program, for type checkers to read. They must refuse the lines marked `rejected`, and no others."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, assert_type

import numpy as np

import ckptds
from ckptds import Dataset, DatasetIterator, Loader


class Point(NamedTuple):
    x: int
    y: float


class Images:
    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        return b"", index


def halve(n: int) -> float:
    return n / 2


def shout(word: str) -> str:
    return word.upper()


def times(n: int, word: str) -> str:
    return n * word


def norm(point: Point) -> float:
    return point.x + point.y


def lengths(words: list[str]) -> list[int]:
    return [len(word) for word in words]


def letters(word: str) -> Dataset[str]:
    return Dataset.from_sequence(word)


def spell() -> Iterator[bytes]:
    yield b"a"


def sources() -> None:
    assert_type(Dataset.range(3), Dataset[int])
    assert_type(Dataset.range(3, output_type=np.int32), Dataset[Any])
    assert_type(Dataset.counter(1, 2), Dataset[int])
    assert_type(Dataset.counter(1, 2, "int8"), Dataset[Any])
    assert_type(Dataset.from_sequence(["a"]), Dataset[str])
    assert_type(Dataset.from_sequence(Images()), Dataset[tuple[bytes, int]])
    assert_type(Dataset.from_sequence(np.eye(2)), Dataset[Any])
    assert_type(Dataset.from_generator(spell), Dataset[bytes])
    assert_type(Dataset.from_tensor_slices([1, 2]), Dataset[Any])
    assert_type(Dataset.list_files("*.txt"), Dataset[str])
    assert_type(Dataset.by_epoch(lambda epoch: Dataset.range(epoch)), Dataset[int])
    assert_type(ckptds.read_lines("a.txt"), Dataset[str])
    assert_type(ckptds.read_tfrecord("a.tfrecord"), Dataset[bytes])
    assert_type(ckptds.read_jsonl("a.jsonl"), Dataset[Any])


def elements(numbers: Dataset[int], words: Dataset[str], points: Dataset[Point], size: int | None) -> None:
    assert_type(numbers.map(halve), Dataset[float])
    assert_type(numbers.map(str), Dataset[str])
    assert_type(numbers.map(lambda n: [n], 2, executor="process", seed=1), Dataset[list[int]])
    assert_type(words.map(len), Dataset[int])
    assert_type(words.map(lengths, batch_size=8), Dataset[int])
    assert_type(points.map(norm), Dataset[float])
    assert_type(points.map(lambda point: point.y), Dataset[float])
    assert_type(points.filter(lambda point: point.y), Dataset[Point])
    assert_type(numbers.random_map(lambda n, rng: n + rng.random(), seed=1), Dataset[float])
    assert_type(numbers.filter(lambda n: n % 2).take_while(lambda n: n < 9), Dataset[int])
    assert_type(words.flat_map(letters), Dataset[str])
    assert_type(numbers.flat_map(Dataset.range), Dataset[int])
    assert_type(words.interleave(ckptds.read_lines, 4, executor="process"), Dataset[str])
    assert_type(words.scan(0, lambda total, word: (total + 1, len(word))), Dataset[int])
    assert_type(words.reduce(0, lambda total, word: total + len(word)), int)
    assert_type(words.apply(lambda ds: ds.map(len)), Dataset[int])
    assert_type(words.group_by_window(len, lambda key, window: window.take(1), 2), Dataset[str])
    assert_type(words.shuffle().repeat().skip(1).take(9).shard(2, 0).unique().cache().prefetch(1), Dataset[str])
    assert_type(words.ignore_errors().assert_cardinality(3), Dataset[str])
    assert_type(words.split([0.5, 0.5]), list[Dataset[str]])
    assert_type(words.split({"train": 1.0}), dict[str, Dataset[str]])
    numbers.map(shout)  # rejected
    numbers.map(times)  # rejected
    numbers.filter(shout)  # rejected
    numbers.flat_map(halve)  # rejected
    numbers.interleave(letters)  # rejected
    numbers.random_map(halve, seed=1)  # rejected
    numbers.map(halve, executor="fork")  # rejected
    numbers.map(halve, num_workers=2)  # rejected
    words.map(lengths)  # rejected
    words.map(shout, batch_size=8)  # rejected


def tuples(numbers: Dataset[int], words: Dataset[str]) -> None:
    pairs = Dataset.zip(numbers, words)
    assert_type(pairs, Dataset[tuple[int, str]])
    assert_type(words.enumerate(), Dataset[tuple[int, str]])
    assert_type(Dataset.zip(numbers, words, pairs), Dataset[tuple[int, str, tuple[int, str]]])
    assert_type(Dataset.zip({"a": numbers, "b": numbers}), Dataset[dict[str, int]])
    assert_type(pairs.map(times), Dataset[str])
    assert_type(pairs.map(lambda n, word: (word, n)), Dataset[tuple[str, int]])
    assert_type(pairs.filter(lambda n, word: n < len(word)), Dataset[tuple[int, str]])
    assert_type(pairs.flat_map(lambda n, word: letters(word)), Dataset[str])
    assert_type(pairs.random_map(lambda pair, rng: pair[0], seed=1), Dataset[int])
    Dataset.zip(words, numbers).map(times)  # rejected
    pairs.map(halve)  # rejected


def batches(numbers: Dataset[int], words: Dataset[str], size: int | None) -> None:
    assert_type(numbers.batch(2), Dataset[Any])
    assert_type(numbers.padded_batch(2), Dataset[Any])
    assert_type(numbers.batch(2).unbatch(), Dataset[Any])
    assert_type(words.batch(2, collate=lengths).distribute(2, 0), Dataset[list[int]])
    assert_type(words.batch_by_size(len, 9, collate=lengths), Dataset[list[int]])
    assert_type(words.batch_by_size(len, 9), Dataset[Any])
    numbers.batch(2, collate=lengths)  # rejected
    numbers.batch(2, drop_last=True)  # rejected


def mixtures(numbers: Dataset[int], words: Dataset[str]) -> None:
    assert_type(Dataset.sample_from_datasets([words, words], [1, 2]), Dataset[str])
    assert_type(Dataset.sample_from_datasets({"a": words}, {"a": 1}, measure=len), Dataset[str])
    assert_type(Dataset.choose_from_datasets([words, words], numbers), Dataset[str])
    assert_type(numbers.concatenate(words), Dataset[int | str])


def reading(words: Dataset[str]) -> None:
    assert_type(iter(words), DatasetIterator[str])
    assert_type(next(words.iterator(epoch=1)), str)
    assert_type(words.iterator().get_next(), str)
    assert_type(words[0], str)
    with Loader(words) as loader:
        assert_type(loader, Loader[str])
        assert_type(list(loader), list[str])


def covariance(words: Dataset[str]) -> tuple[Dataset[Sequence[str]], DatasetIterator[object], Loader[object]]:
    iterator, loader = iter(words), Loader(words)
    return words, iterator, loader


def no_narrowing(things: Dataset[object]) -> Dataset[str]:
    return things  # rejected


def bare_annotations(ds: Dataset, iterator: DatasetIterator, loader: Loader) -> Dataset:
    assert_type(next(iterator), Any)
    assert_type(next(iter(loader)), Any)
    assert_type(ds.map(halve), Dataset[float])
    assert_type(ds.map(times), Dataset[str])
    assert_type(ds.map(lambda row: str(row["text"])), Dataset[str])
    assert_type(ds.map(lambda image, label: int(label)), Dataset[int])
    assert_type(ds.map(lengths, batch_size=2), Dataset[int])
    assert_type(ds.filter(lambda row: row["ok"]), Dataset[Any])
    assert_type(ds.filter(times), Dataset[Any])
    assert_type(ds.interleave(letters), Dataset[str])
    return Dataset.range(3)
