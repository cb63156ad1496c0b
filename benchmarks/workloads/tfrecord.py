"""Each record of a TFRecord file, as bytes."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import ckptds
from benchmarks import data
from benchmarks.settings import Settings
from benchmarks.workloads.base import Contender, Workload, unbatched

_BUFFER = 2**18


class Records(NamedTuple):
    path: str
    number: int
    checksum: int


def prepare(settings: Settings, count: int) -> Records:
    texts, path = list(data.documents(count)), settings.folder / "records.tfrecord"
    data.write_tfrecord(path, texts)
    return Records(str(path), count, sum(zlib.crc32(text.encode()) for text in texts))


def limit(records: Records, seed: int) -> Iterator[bytes]:
    with open(records.path, "rb", _BUFFER) as file:
        # One read takes a record's trailing checksum together with the next one's header.
        read, unpack = file.read, struct.Struct("<4xQ4x").unpack
        framing = bytes(4) + read(12)
        while len(framing) == 16:
            yield read(unpack(framing)[0])
            framing = read(16)


def ours(records: Records, seed: int) -> Iterable[bytes]:
    return ckptds.read_tfrecord(records.path)


def tf_data(records: Records, seed: int) -> Iterable[bytes]:
    import tensorflow as tf

    return unbatched(tf.data.TFRecordDataset(records.path, buffer_size=_BUFFER))


def grain(records: Records, seed: int) -> Any:
    import grain

    return grain.experimental.TFRecordIterDataset(records.path)


WORKLOAD = Workload(
    name="TFRecord",
    size=200_000,
    prepare=prepare,
    limit=limit,
    contenders={
        "ckptds": Contender(ours),
        "tf.data": Contender(tf_data),
        "Grain": Contender(grain),
        "torchdata": Contender(None),
        "datasets": Contender(None),
    },
    unit="records",
    tally=lambda record: (1, zlib.crc32(record)),
    expected=lambda records: (records.number, records.checksum),
    target=0.45,
    notes=(
        "ckptds and tf.data verify checksums; Grain and the limit do not. "
        "torchdata and datasets have no TFRecord reader."
    ),
)
