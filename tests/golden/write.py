"""Adds the golden files that are missing. Those that exist are the record of a release, and stay as they are."""

import gzip
import io
import json
import struct
import tarfile

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ckptds
from ckptds import Dataset
from tests.golden import pipelines
from tests.golden.pipelines import DATA, FOLDER, PIPELINES
from tests.helpers import read, restored, state_at


def add(path, make):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content := make(), bytes):
            path.write_bytes(content)
        print("wrote", path.relative_to(FOLDER))


def add_elements(name, source, count):
    add(FOLDER / f"{name}.txt", lambda: "".join(f"{element!a}\n" for element in read(source, count)).encode())


def tfrecord(payload):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def tar(rows):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for row in rows:
            member = tarfile.TarInfo(f"{row['id']}.txt")
            member.size = len(row["text"])
            archive.addfile(member, io.BytesIO(row["text"].encode()))
    return buffer.getvalue()


def add_data():
    rows = [{"id": i, "text": f"row {i}"} for i in range(12)]
    for name in "abc":
        add(DATA / f"{name}.txt", lambda name=name: "".join(f"{name}{i}\r\n" for i in range(4)).encode())
    add(DATA / "rows.jsonl.gz", lambda: gzip.compress("\n".join(map(json.dumps, rows)).encode(), mtime=0))
    add(DATA / "rows.csv", lambda: ("id,text\n" + "".join(f'{i},"row\n{i}"\n' for i in range(12))).encode())
    add(DATA / "rows.parquet", lambda: pq.write_table(pa.Table.from_pylist(rows), DATA / "rows.parquet", 4))
    add(DATA / "rows.tfrecord", lambda: b"".join(tfrecord(row["text"].encode()) for row in rows))
    add(DATA / "rows.tar", lambda: tar(rows))
    add(DATA / "tokens.npy", lambda: np.save(DATA / "tokens.npy", np.arange(48, dtype="<u2")))
    add(DATA / "saved.ckptds", lambda: Dataset.range(12).map(pipelines.tokens).save(DATA / "saved.ckptds"))


def main():
    add_data()
    for name, make in PIPELINES.items():
        add(FOLDER / "states" / f"{name}.state", lambda make=make: state_at(make(), 5))
        add_elements(f"states/{name}", make(), 30)
    adapted = restored(pipelines.mixture(a=1, b=4, c=2), state_at(pipelines.mixture(a=1, b=1), 20), adapt=True)
    add(FOLDER / "adapted.state", adapted.save_state)
    add_elements("adapted", adapted, None)
    add(FOLDER / "wrapped.dataset", lambda: ckptds.wrap_dataset(pipelines.wrapped()))
    add(FOLDER / "standalone.state", lambda: state_at(pipelines.wrapped(), 2, standalone=True))
    add_elements("wrapped", pipelines.wrapped(), None)
    add(FOLDER / "values.value", lambda: ckptds.codec.encode(pipelines.values()))
    for number, tensor in enumerate(pipelines.tensors()):
        add(FOLDER / "tensors" / f"{number}.tensor", lambda tensor=tensor: ckptds.serialize_tensor(tensor))
    add(FOLDER / "filled.cache", lambda: read(pipelines.cached(FOLDER / "filled.cache")))
    at_five = restored(pipelines.R, state_at(pipelines.R, 5))
    add(FOLDER / "store", lambda: ckptds.CheckpointStore(FOLDER / "store").save(7, at_five, {"w": np.eye(2)}))


if __name__ == "__main__":
    main()
