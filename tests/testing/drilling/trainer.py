"""A numpy training program that resumes exactly, unless its arguments name faults. Some name harmless habits."""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import numpy as np

import ckptds

folder, traits = Path(sys.argv[1]), set(sys.argv[2:])
EPOCHS, BATCHES = 4, 12
SAVE_EVERY = 10**6 if traits & {"never-saves", "saves-on-signal"} else BATCHES if "by-epoch" in traits else 4

noise = np.random.default_rng(None if "unseeded-data" in traits else 3)
rows = ckptds.Dataset.from_tensor_slices(np.random.default_rng(0).normal(size=(BATCHES * 2, 3)))
ds = rows.shuffle(seed=1).batch(2)
if traits & {"noisy-map", "unseeded-data"}:
    ds = ds.map(lambda batch: batch + noise.normal())
if "inner-iterators" in traits:
    ds = ds.map(lambda batch: batch + sum(ckptds.Dataset.range(3).iterator())).prefetch(2)
loader = ckptds.Loader(ds)
rng = np.random.default_rng(None if "unseeded-model" in traits else 2)
state = {"weights": np.zeros(3), "momentum": np.zeros(3), "rate": 0.1, "step": 0, "epoch": 0}
signals = []
if "saves-on-signal" in traits:
    signal.signal(signal.SIGTERM, lambda *_: signals.append(True))


def write(name, value):
    with open(folder / (name if "in-place" in traits else "partial"), "wb") as file:
        pickle.dump(value, file)
    if "in-place" not in traits:
        os.replace(file.name, folder / name)


def save():
    position = None if traits & {"no-loader", "epoch-number", "drops-batches"} else loader.state_dict()
    write("checkpoint", {**state, "rng": rng.bit_generator.state, "loader": position})
    if "two-files" in traits:
        write("momentum", state["momentum"])


def load():
    saved = pickle.loads((folder / "checkpoint").read_bytes())
    forgotten = {"momentum": "no-optimizer", "rate": "no-scheduler"}
    state.update({name: saved[name] for name in state if forgotten.get(name) not in traits})
    if "two-files" in traits:
        state["momentum"] = pickle.loads((folder / "momentum").read_bytes())
    if "no-generator" not in traits:
        rng.bit_generator.state = saved["rng"]
    if saved["loader"]:
        loader.load_state_dict(saved["loader"])


def train(batch):
    if "save-first" in traits and state["step"] % SAVE_EVERY == 0:
        save()
    time.sleep(0.002)
    state["momentum"] = 0.9 * state["momentum"] + batch.mean(0) - state["weights"] + rng.normal(size=3)
    state["weights"] = state["weights"] + state["rate"] * state["momentum"]
    state["rate"] *= 0.99
    state["step"] += 1
    with open(folder / "log.txt", "a") as log:
        print(state["step"], time.time(), file=log)
    if signals or ("save-first" not in traits and state["step"] % SAVE_EVERY == 0):
        save()
    if signals:
        sys.exit(0)
    if "validates" in traits and state["step"] % 5 == 0:
        validate()


def validate():
    return list(rows.batch(3).iterator())


def batches():
    while True:
        yield from loader


if (folder / "checkpoint").exists() and "no-load" not in traits:
    try:
        load()
    except EOFError:
        if "swallows-errors" not in traits:
            raise
if "validates" in traits:
    validate()

if "by-epoch" in traits:  # It saves the number of the epoch that it is in, and begins with that one again.
    for epoch in range(state["epoch"], EPOCHS):
        state["epoch"] = epoch
        for batch in ds.iterator(epoch=epoch) if "epoch-number" in traits else loader:
            train(batch)
elif "to-the-end" in traits:
    while loader.epoch < EPOCHS:
        for batch in loader:
            train(batch)
else:
    stream = batches()
    for _ in range(state["step"] if "drops-batches" in traits else 0):
        next(stream)
    while state["step"] < EPOCHS * BATCHES:
        train(next(stream))
np.save(folder / "weights.npy", state["weights"])
