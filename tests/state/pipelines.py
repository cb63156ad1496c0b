"""Small pipelines that between them use every operator and reader, and blobs from all along them.

The functions take any element, so that an exception under a mutated blob is never theirs.
"""

import contextlib

import numpy as np

import ckptds
from ckptds import Dataset
from tests.files import formats


def same(*element):
    return element[0] if len(element) == 1 else element


def keep(*element):
    return len(repr(element)) % 5 != 0


def always(*element):
    return True


def drawn(element, rng):
    return int(rng.integers(10))


def counted(total, element):
    return total + 1 if type(total) is int else 0, element


def parity(*element):
    return len(repr(element)) % 2


def length_of(*element):
    return len(repr(element)) % 7


def reduced(key, window):
    return window.shuffle(2)


def document(number):
    return np.arange(int(number) % 7 + 1)


def inner(number):
    return Dataset.range(int(number) % 5).shuffle(2)


def nested(number):
    return Dataset.range(int(number) % 3 + 2).interleave(inner, 2)


def flattened(window):
    return window.batch(2)


def part(number):
    return Dataset.range(number, number + 5).shuffle(2).repeat().batch(2)


def some_numbers():
    yield from range(12)


class Counting:
    """A foreign iterator."""

    at = 0

    def __next__(self):
        self.at += 1
        return self.at

    def get_state(self):
        return {"at": self.at}

    def set_state(self, state):
        self.at = len(repr(state))


FUNCTIONS = [same, keep, always, drawn, counted, parity, length_of, reduced, document, inner, nested, flattened]
FUNCTIONS += [part, some_numbers]


def adaptable(batch=2, take=9, passes=2, weights=(1, 1)):
    sources = [Dataset.range(6).repeat(passes), Dataset.range(100, 140).take(take)]
    return Dataset.sample_from_datasets(sources, weights).batch(batch).shuffle(3)


def pipelines(folder):
    """By name. Their files are written to `folder`."""
    numbers, table = Dataset.range(20), Dataset.from_tensor_slices({"x": np.arange(24).reshape(12, 2), "y": range(12)})
    documents = numbers.map(document)
    found = {
        "indexed": table.shuffle(seed=1).repeat(3).skip(1).shard(2, 1).batch(2),
        "counter": Dataset.counter().batch(2).enumerate().take(30),
        "endless": Dataset.counter().shuffle(4).window(2).flat_map(flattened).unbatch(),
        "elements": numbers.random_map(drawn, seed=1).filter(keep).ignore_errors().take_while(always).unique(),
        "scan": Dataset.from_sequence(list("abcdefgh")).scan(0, counted).repeat(2).repeat(),
        "shuffles": numbers.shuffle(3).shuffle(4).repeat(2),
        "unbatch": table.batch(5).unbatch().batch(3).rebatch(2),
        "window": numbers.window(3, 1, 2).flat_map(flattened),
        "pack": documents.pack(5).pack(7, mode="fit"),
        "padded": documents.padded_batch(3),
        "group": numbers.group_by_window(parity, reduced, 3),
        "bucket": documents.bucket_by_sequence_length(length_of, [2, 4], [2, 3, 2]),
        "zip": Dataset.zip({"a": numbers.shuffle(2), "b": Dataset.from_tensors(1).repeat()}).batch(2),
        "concatenate": Dataset.range(3).concatenate(numbers.shuffle(2)).concatenate(Dataset.range(2)).batch(2),
        "choose": Dataset.choose_from_datasets([Dataset.range(3), numbers], Dataset.range(2).repeat(9), False),
        "sample": Dataset.sample_from_datasets({"few": Dataset.range(3), "many": numbers}).shuffle(2),
        "interleave": numbers.interleave(nested, 3, 2).shuffle(2),
        "threads": numbers.interleave(inner, 2, num_parallel_calls=2).map(same, 2).prefetch(2),
        "partitioned": Dataset.partitioned(part, 4).take(12),
        "rank": numbers.shuffle(3).map(same).batch(4).distribute(2, 1),
        "generator": Dataset.from_generator(some_numbers).cache().repeat(2),
        "stateful": Dataset.from_stateful(Counting).take(9),
        "file cache": numbers.map(same).cache(folder / "cache"),
        "adaptable": adaptable(),
        "splits": numbers.split([0.8, 0.2])[0].filter(keep).split([0.7, 0.3])[0],
        "seeded": numbers.map(same, seed=1).assert_cardinality(20),
        "by epoch": Dataset.by_epoch(inner).repeat(5),
        "by size": documents.batch_by_size(length_of, 12, buffer_size=6),
    }
    for form in [*formats.UNCOMPRESSED, formats.COMPRESSED[0], formats.COMPRESSED[-1]]:
        pattern, _ = form.shards(folder)
        found[form.suffix] = form.read(pattern).shuffle(2)
    for form in [*formats.STREAMS[:5], formats.STREAMS[6], formats.PARQUET, formats.COMPRESSED[2]]:
        pattern, _ = form.shards(folder / "indexed")
        index = form is formats.PARQUET or folder / f"{form.suffix}.index"
        reader = form.read(pattern, index=index)
        found[f"{form.suffix} by index"] = reader.shuffle(2 if form in formats.COMPRESSED else None)
    found["list_files"] = Dataset.list_files(str(folder / "*.txt")).repeat(2)
    return found


def states(dataset, *, standalone=False, start=None, most=40):
    """The state at each of the first positions, and after the end if that comes."""
    with iter(dataset) as iterator:
        if start is not None:
            iterator.restore_state(start, adapt=True)
        found = [iterator.save_state(standalone=standalone)]
        for _ in range(most):
            passed = iterator.advance(1)
            found.append(iterator.save_state(standalone=standalone))
            if not passed:
                break
    return found


def wrapped(datasets):
    """Those that can be wrapped, as blobs by name."""
    found = {}
    for name, dataset in datasets.items():
        with contextlib.suppress(ckptds.NotSerializableError):
            found[name] = ckptds.wrap_dataset(dataset)
    return found
