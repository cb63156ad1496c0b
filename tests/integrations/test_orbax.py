"""An iterator as an item of an Orbax checkpoint."""

import functools
import os
import re
import socket
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import ckptds
from ckptds import Dataset

ocp = pytest.importorskip("orbax.checkpoint")

from ckptds.integrations.orbax import IteratorHandler, IteratorRestore, IteratorSave  # noqa: E402

ROWS = Dataset.range(20).shuffle(seed=1)


def parts():
    return Dataset.partitioned(lambda part: Dataset.counter(100 * part).batch(1), 2)


def manager(folder, **options):
    return ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options))


def save(folder, item):
    with manager(folder) as checkpoints:
        checkpoints.save(0, args=ocp.args.Composite(data=IteratorSave(item)))


def restore(folder, item, **options):
    with manager(folder) as checkpoints:
        return checkpoints.restore(0, args=ocp.args.Composite(data=IteratorRestore(item, **options))).data


@pytest.mark.parametrize("in_background", [True, False])
@pytest.mark.parametrize("make", [iter, ckptds.Loader])
def test_the_position_at_the_call_is_saved_beside_the_model(tmp_path, make, in_background):
    source = make(ROWS)
    with manager(tmp_path, enable_async_checkpointing=in_background, save_interval_steps=3) as checkpoints:
        for step, row in enumerate(islice(source, 9)):
            model = ocp.args.StandardSave({"last": np.array([row])})
            checkpoints.save(step, args=ocp.args.Composite(model=model, data=IteratorSave(source)))
    order = list(ROWS.iterator())
    with manager(tmp_path) as checkpoints:
        assert checkpoints.all_steps() == [0, 3, 6]
        for step in (0, 3, 6):
            fresh, model = make(ROWS), ocp.args.StandardRestore({"last": np.array([0])})
            restored = checkpoints.restore(step, args=ocp.args.Composite(model=model, data=IteratorRestore(fresh)))
            assert restored.data is fresh
            assert [*restored.model["last"], *islice(fresh, 3)] == order[step : step + 4]


def test_a_loader_keeps_its_epoch(tmp_path):
    loader = ckptds.Loader(ROWS)
    list(loader), next(iter(loader))
    save(tmp_path, loader)
    assert list(restore(tmp_path, ckptds.Loader(ROWS))) == list(ROWS.iterator(epoch=1))[1:]


@pytest.mark.parametrize("kind", [ocp.Checkpointer, ocp.AsyncCheckpointer])
def test_a_bare_checkpointer_takes_the_handler(tmp_path, kind):
    it = ROWS.iterator()
    it.advance(15)
    with kind(IteratorHandler()) as checkpointer:
        checkpointer.save(tmp_path / "data", args=IteratorSave(it))
        rest = list(it)
    with kind(IteratorHandler()) as checkpointer:
        assert list(checkpointer.restore(tmp_path / "data", args=IteratorRestore(ROWS.iterator()))) == rest


def test_another_batch_size_needs_adapt(tmp_path):
    it = iter(Dataset.range(8).batch(2))
    next(it)
    save(tmp_path, it)
    larger = Dataset.range(8).batch(3)
    with pytest.raises(ckptds.MismatchError, match="batch_size"):
        restore(tmp_path, iter(larger))
    assert next(restore(tmp_path, iter(larger), adapt=True)).tolist() == [2, 3, 4]
    assert next(iter(restore(tmp_path, ckptds.Loader(larger, adapt=True)))).tolist() == [2, 3, 4]


def test_a_damaged_or_missing_state_is_refused(tmp_path):
    save(tmp_path, ROWS.iterator())
    [path] = tmp_path.glob("0/data/state-*")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ckptds.CorruptBlobError):
        restore(tmp_path, ROWS.iterator())
    path.unlink()
    with pytest.raises(ckptds.CorruptBlobError, match="IteratorSave"):
        restore(tmp_path, ROWS.iterator())


@pytest.mark.parametrize("arguments", [IteratorSave, IteratorRestore])
def test_a_dataset_in_place_of_its_iterator_is_refused(arguments):
    with pytest.raises(TypeError, match=r"iter\(dataset\)"):
        arguments(ROWS)


def test_a_restore_without_arguments_gives_the_blob(tmp_path):
    it = ROWS.iterator()
    it.advance(3)
    save(tmp_path, it)
    with manager(tmp_path) as checkpoints:
        assert checkpoints.restore(0).data == it.save_state()


def run_process(folder, address, rank):
    """One of two JAX processes: read three batches, save, and restore."""
    import jax
    from jaxlib import _jax

    # JAX has no option for where its collectives listen, and would use the machine's own name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    pipelines = {"parts": parts().distribute(2, rank), "shards": Dataset.range(20).shard(2, rank).batch(1)}
    for name, ds in pipelines.items():
        loader = ckptds.Loader(ds)
        list(islice(loader, 3))
        save(f"{folder}/{name}", loader)
        print("next is", next(restore(f"{folder}/{name}", iter(ds))).item(), flush=True)
    jax.distributed.shutdown()


def test_two_processes_restore_their_own_states_and_one_process_merges_them(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen([sys.executable, __file__, tmp_path, address, rank], env=environment, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        printed = [re.findall(rb"next is (\d+)", process.communicate(timeout=300)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert printed == [[b"3", b"6"], [b"103", b"7"]]
    assert next(restore(tmp_path / "parts", iter(parts()))).tolist() == [3, 103]
    with pytest.raises(ckptds.MismatchError, match="shard"):
        restore(tmp_path / "shards", iter(Dataset.range(20).shard(1, 0).batch(1)))


if __name__ == "__main__":
    run_process(sys.argv[1], sys.argv[2], int(sys.argv[3]))
