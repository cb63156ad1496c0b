"""Preprocess on a Dask cluster, lose one of its workers on the way, and finish on this machine alone.

Run with `python examples/dask_cluster.py`, after `pip install distributed`.
"""

import logging
import os
import signal
import time
from itertools import islice

import numpy as np
from distributed import Client, LocalCluster

from ckptds import Dataset


def augment(index, rng):
    time.sleep(0.002)  # Stands for decoding.
    return np.float32(index) + rng.random(8, np.float32)


def pipeline(**workers):
    return Dataset.range(2000).shuffle(seed=1).random_map(augment, seed=2, **workers).batch(50)


def main():
    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    no_pages = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs=no_pages, **local) as cluster,
        Client(cluster) as client,
        iter(pipeline(num_parallel_calls=4, executor=client.get_executor(pure=False))) as it,
    ):
        batches = list(islice(it, 10))
        victim = min(client.run(os.getpid).values())
        os.kill(victim, signal.SIGKILL)
        print(f"killed worker {victim} after {len(batches)} batches")
        batches += islice(it, 25)
        blob = it.save_state()

    with iter(pipeline()) as it:
        it.restore_state(blob)
        batches += it

    same = np.array_equal(batches, list(pipeline(num_parallel_calls=8)))
    print(f"{len(batches)} batches, equal to a run without the cluster: {same}")


if __name__ == "__main__":
    main()
