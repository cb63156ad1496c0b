"""Adds the golden files that are missing. Those that exist are the record of a release, and stay as they are.

New files go in the newest version's folder. `python -m tests.golden.write --all`, run at its release,
also gives it states of the older pipelines.
"""

import gzip
import io
import json
import struct
import sys
import tarfile

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ckptds
from ckptds import Dataset
from tests.files.formats import megatron_bytes, tar_bytes
from tests.golden import pipelines
from tests.golden.pipelines import DATA, FOLDER, NEWEST, PIPELINES
from tests.helpers import read, restored, state_at


def add(path, make):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content := make(), bytes):
            path.write_bytes(content)
        print("wrote", path.relative_to(FOLDER.parent))


def located(name):
    renewed = "--all" in sys.argv and not name.endswith((".txt", ".tensor", ".value"))
    return FOLDER / name if (FOLDER / name).exists() and not renewed else NEWEST / name


def add_elements(name, source, count):
    add(located(f"{name}.txt"), lambda: "".join(f"{element!a}\n" for element in read(source, count)).encode())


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
    add(NEWEST / "data" / "rows.json", lambda: json.dumps(rows, indent=1).encode())
    add(NEWEST / "data" / "bad.jsonl", lambda: "".join(f"{json.dumps(row)}\noops\n" for row in rows).encode())
    for suffix, data in zip(("bin", "idx"), megatron_bytes([[[i], range(i % 3)] for i in range(12)]), strict=True):
        add(NEWEST / "data" / f"documents.{suffix}", lambda data=data: data)
    add(DATA / "rows.csv", lambda: ("id,text\n" + "".join(f'{i},"row\n{i}"\n' for i in range(12))).encode())
    add(DATA / "rows.parquet", lambda: pq.write_table(pa.Table.from_pylist(rows), DATA / "rows.parquet", 4))
    add(DATA / "rows.tfrecord", lambda: b"".join(tfrecord(row["text"].encode()) for row in rows))
    add(DATA / "rows.tar", lambda: tar(rows))
    members = [(f"{i}.{kind}", kind.encode() * i) for kind in "ab" for i in range(6)]
    add(NEWEST / "data" / "unsorted.tar", lambda: tar_bytes(members))
    add(DATA / "tokens.npy", lambda: np.save(DATA / "tokens.npy", np.arange(48, dtype="<u2")))
    add(DATA / "saved.ckptds", lambda: Dataset.range(12).map(pipelines.tokens).save(DATA / "saved.ckptds"))


def main():
    add_data()
    for name, make in PIPELINES.items():
        add(located(f"states/{name}.state"), lambda make=make: state_at(make(), 5))
        add_elements(f"states/{name}", make(), 30)
    adapted = restored(pipelines.mixture(a=1, b=4, c=2), state_at(pipelines.mixture(a=1, b=1), 20), adapt=True)
    add(located("adapted.state"), adapted.save_state)
    add_elements("adapted", adapted, None)
    changed = restored(pipelines.shards("b.txt"), state_at(pipelines.shards("a.txt"), 4), adapt=True)
    add(located("changed_files.state"), changed.save_state)
    add_elements("changed_files", changed, None)
    add(located("wrapped.dataset"), lambda: ckptds.wrap_dataset(pipelines.wrapped()))
    add(located("standalone.state"), lambda: state_at(pipelines.wrapped(), 2, standalone=True))
    add_elements("wrapped", pipelines.wrapped(), None)
    add(located("values.value"), lambda: ckptds.codec.encode(pipelines.values()))
    for number, tensor in enumerate(pipelines.tensors()):
        add(located(f"tensors/{number}.tensor"), lambda tensor=tensor: ckptds.serialize_tensor(tensor))
    add(located("filled.cache"), lambda: read(pipelines.cached(located("filled.cache"))))
    at_five = restored(pipelines.R, state_at(pipelines.R, 5))
    add(located("store"), lambda: ckptds.CheckpointStore(located("store")).save(7, at_five, {"w": np.eye(2)}))
    add(NEWEST / "named", lambda: ckptds.CheckpointStore(NEWEST / "named").save(3, pipelines.named(3)))
    loader = pipelines.data_loader(5)
    list(loader), next(iter(loader))
    add(NEWEST / "data_loader.state", loader.save_state)
    unbroken = pipelines.data_loader(5)
    add_elements("data_loader", [*unbroken, *unbroken, *unbroken], None)
    loader = pipelines.remembering_loader()
    list(loader), list(loader)
    add(NEWEST / "sampler_memory.state", loader.save_state)
    add_elements("sampler_memory", [*loader, *loader, *loader], None)


if __name__ == "__main__":
    main()
