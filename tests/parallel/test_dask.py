"""A real Dask cluster on loopback."""

import logging
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.parallel.helpers import ROOT

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    no_pages = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs=no_pages, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_equal_inputs_give_separate_writable_elements(client):
    ds = Dataset.from_tensors(5).repeat(30).map(lambda x: np.full(10_000, x), 4, executor=client.get_executor())
    for array in ds:
        assert (array == 5).all()
        array[:] = 0


def test_an_error_arrives_at_its_position_with_its_type(client):
    with iter(Dataset.range(-20, 20).map(lambda x: 100 // int(x), 4, executor=client.get_executor())) as it:
        assert [next(it) for _ in range(20)] == [100 // x for x in range(-20, 0)]
        with pytest.raises(ZeroDivisionError):
            next(it)


def test_the_stream_survives_a_killed_worker_and_the_executor_survives_the_stream(client):
    executor, seen = client.get_executor(), []
    with iter(Dataset.range(3000).map(lambda x: (x * 2, os.getpid()), 4, executor=executor)) as it:
        for value, worker in it:
            seen.append(value)
            if len(seen) == 500:
                assert worker != os.getpid()
                os.kill(worker, signal.SIGKILL)
    assert seen == list(range(0, 6000, 2))
    assert executor.submit(int, "7").result() == 7


def test_the_example_runs():
    command = [sys.executable, ROOT / "examples" / "dask_cluster.py"]
    printed = subprocess.check_output(command, text=True, timeout=300, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "40 batches, equal to a run without the cluster: True" in printed


def test_an_index_is_built_on_the_cluster(client, tmp_path):
    def parse(file, offset):
        assert distributed.get_worker()
        return ((line, file.tell()) for line in file)

    for number in range(5):
        (tmp_path / f"{number}.txt").write_text(f"{number}\n" * number)
    reader = ckptds.read_records(tmp_path / "*.txt", parse)
    assert ckptds.build_index(reader, tmp_path / "a", executor=client.get_executor(), check=True) == (5, 5, 10, 0, [])
    ckptds.build_index(ckptds.read_jsonl(tmp_path / "*.txt"), tmp_path / "b", executor=client.get_executor())
    assert list(ckptds.read_jsonl(tmp_path / "*.txt", index=tmp_path / "b")) == [1, 2, 2, 3, 3, 3, 4, 4, 4, 4]
