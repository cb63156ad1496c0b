"""TorchLoader, torch datasets as sources, and torch.distributed.checkpoint."""

import collections
import contextlib
import dataclasses
import io
import json
import os
import subprocess
import sys
import textwrap
import warnings
from itertools import islice
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ckptds
from ckptds import Dataset

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.utils.data import DataLoader, Subset, TensorDataset  # noqa: E402

from ckptds.integrations.torch import TorchLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
Pair = collections.namedtuple("Pair", "x y")


def converted(batch, **options):
    return next(iter(TorchLoader(Dataset.range(1).map(lambda _: batch), **options)))


def parts():
    def make_part(part):
        return Dataset.range(100 * part, 100 * part + 30).filter(lambda x: x % 3).shuffle(5).repeat().batch(2)

    return Dataset.partitioned(make_part, 4)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        *[(name, name) for name in ["bool", "uint8", "int8", "int16", "int32", "int64", "uint64"]],
        *[(name, name) for name in ["float16", "float32", "float64", "complex64", "complex128"]],
        ("uint16", "int64"),
        ("uint32", "int64"),
        (">f4", "float32"),
        (">u2", "int64"),
        (np.longlong, "int64"),
        (np.ulonglong, "uint64"),
        (ml_dtypes.bfloat16, "bfloat16"),
        (ml_dtypes.float8_e4m3fn, "float8_e4m3fn"),
    ],
)
def test_arrays_and_scalars_become_tensors_of_the_same_values(dtype, expected):
    array = np.array([[0, 1, -3], [7, -1, 96]]).astype(dtype)  # As unsigned, these are the largest values.
    for leaf in (array, array[1, 1], array[:0], array.T):
        tensor = converted(leaf)
        assert (tensor.dtype, tensor.shape) == (getattr(torch, expected), leaf.shape)
        assert tensor.tolist() == leaf.tolist()


@pytest.mark.filterwarnings("error")
def test_arrays_that_torch_cannot_share_are_copied():
    frozen = np.frombuffer(bytes([1, 2, 3]), np.uint8)
    converted(frozen).zero_()
    assert frozen.tolist() == [1, 2, 3]
    assert converted(np.arange(3)[::-1]).tolist() == [2, 1, 0]
    assert converted(np.arange(1)[::-1]).tolist() == [0]


def test_structure_is_kept_and_text_becomes_lists():
    rows = [{"pair": Pair(row, 0.5), "text": f"t{row}", "raw": b"\0", "nothing": None} for row in range(2)]
    [batch] = TorchLoader(Dataset.from_sequence(rows).batch(2))
    pair = batch.pop("pair")
    assert type(pair) is Pair and torch.equal(pair.x, torch.tensor([0, 1]))
    assert batch == {"text": ["t0", "t1"], "raw": [b"\0", b"\0"], "nothing": [None, None]}


def test_ragged_arrays_become_a_list_of_tensors():
    ragged = np.array([np.arange(1), np.arange(2)], dtype=object)
    assert [(type(each), each.tolist()) for each in converted(ragged)] == [(torch.Tensor, [0]), (torch.Tensor, [0, 1])]


def test_what_torch_has_no_dtype_for_stays_as_it_is():
    leaves = (np.zeros(2, "M8[s]"), np.zeros(2, "i4,f4"), np.zeros(2, ml_dtypes.int4), np.str_("a"), 3, None)
    assert all(after is before for after, before in zip(converted(leaves), leaves, strict=True))


def test_device_moves_every_tensor():
    batch = converted({"array": np.zeros(2), "tensors": [torch.zeros(1)]}, device="meta")
    assert batch["array"].is_meta and batch["tensors"][0].is_meta


@pytest.mark.parametrize("options", [{}, {"frozen": True, "slots": True}], ids=str)
def test_device_moves_the_tensors_of_a_dataclass_or_a_user_dict_and_keeps_the_class(options):
    kind = dataclasses.make_dataclass("Batch", ["x", "more"], **options)
    original = kind(torch.zeros(2), collections.UserDict(y=np.zeros(1)))
    batch = converted(original, device="meta")
    assert (type(batch), type(batch.more)) == (kind, collections.UserDict)
    assert batch.x.is_meta and batch.more["y"].is_meta
    assert original.x.is_cpu and type(original.more["y"]) is np.ndarray


@pytest.mark.skipif(torch.accelerator.is_available(), reason="pinning works here")
def test_pinning_without_an_accelerator_warns_and_goes_on():
    with pytest.warns(UserWarning, match="no accelerator"):
        assert converted(np.arange(2), pin_memory=True).tolist() == [0, 1]


def test_a_failed_copy_to_the_device_loses_no_batch():
    class OutOfMemoryOnce(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to:
                raise torch.OutOfMemoryError
            return function(*args, **kwargs or {})

    batches = iter(TorchLoader(Dataset.range(6).batch(2), device="cpu"))
    next(batches)
    with OutOfMemoryOnce(), pytest.raises(torch.OutOfMemoryError):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[2, 3], [4, 5]]


def test_the_state_loads_with_weights_only():
    ds, file = Dataset.range(6).batch(2), io.BytesIO()
    first, second = TorchLoader(ds), ckptds.Loader(ds)
    next(iter(first))
    torch.save({"loader": first.state_dict()}, file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["loader"])
    assert [batch.tolist() for batch in second] == [[2, 3], [4, 5]]


@pytest.mark.parametrize("subset", [False, True])
def test_a_torch_dataset_gives_the_batches_of_a_data_loader(subset):
    source = TensorDataset(torch.arange(30.0).reshape(10, 3), torch.arange(10))
    source = Subset(source, [7, 1, 4, 9, 0]) if subset else source
    ds = Dataset.from_sequence(source).shuffle(seed=1).batch(2)
    first, second = TorchLoader(ds), TorchLoader(ds)
    batches = [next(iter(first))]
    second.load_state_dict(first.state_dict())
    order = list(Dataset.range(len(source)).shuffle(seed=1))
    torch.testing.assert_close([*batches, *second], list(DataLoader(source, 2, sampler=order)), rtol=0, atol=0)


def test_a_subset_fetches_each_batch_in_one_call():
    calls = []

    class Batched(TensorDataset):
        def __getitems__(self, indices):
            calls.append(indices)
            return [self[index] for index in indices]

    batches = TorchLoader(Dataset.from_sequence(Subset(Batched(torch.arange(10)), [9, 7, 5, 3])).batch(2))
    assert [x.tolist() for (x,) in batches] == [[9, 7], [5, 3]]
    assert [index for call in calls for index in call] == [9, 7, 5, 3] and len(calls) <= 2


def test_a_row_of_a_tensor_is_copied_without_the_other_rows():
    (row,) = next(iter(Dataset.from_sequence(TensorDataset(torch.zeros(1000, 2)))))
    assert row.untyped_storage().nbytes() == 8


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"requires_grad": True}], ids=str)
def test_tensors_that_numpy_refuses_are_batched_too(options):
    data = torch.randn(4, 2, **options)
    [(batch,)] = TorchLoader(Dataset.from_sequence(TensorDataset(data)).batch(4))
    torch.testing.assert_close(batch, data.detach(), rtol=0, atol=0)


def test_changing_an_element_in_place_leaves_the_source_alone():
    data = torch.ones(4, 2)
    for (row,) in TorchLoader(Dataset.from_sequence(TensorDataset(data))):
        row.zero_()
    assert data.all()


@pytest.mark.parametrize("save", [dcp.save, dcp.async_save], ids=["save", "async_save"])
def test_a_distributed_checkpoint_loads_into_a_fresh_loader_whose_blob_is_shorter(tmp_path, save):
    first, second = TorchLoader(parts()), TorchLoader(parts())
    list(islice(first, 7))
    assert len(second.save_state()) < len(first.save_state())
    saving = save({"model": torch.nn.Linear(1, 1), "loader": first}, checkpoint_id=tmp_path)
    list(islice(first, 3))
    if save is dcp.async_save:
        saving.result()
    dcp.load({"model": torch.nn.Linear(1, 1), "loader": second}, checkpoint_id=tmp_path)
    assert [batch.tolist() for batch in islice(second, 4)] == [batch.tolist() for batch in parts().skip(7).take(4)]


def test_some_parts_cannot_be_saved_without_a_process_group():
    with pytest.raises(ckptds.CheckpointError, match="init_process_group"):
        TorchLoader(parts().distribute(2, 0)).state_dict()


LAST_RANK = """
    import socket, sys, torch.distributed as dist
    import ckptds
    from ckptds.integrations.torch import DataLoader, TorchLoader
    from torch.testing._internal.distributed.fake_pg import FakeStore  # Registers the backend that needs no peer.

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    host = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    dist.init_process_group("fake", store=dist.TCPStore("127.0.0.1", port), rank=1, world_size=2)
    del host
    print(list(TorchLoader(ckptds.read_lines("*.txt").shard(2, 1))), list(DataLoader(range(2), None)))
"""


def test_a_rank_goes_on_after_the_store_has_gone_with_rank_0(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    command = [sys.executable, "-c", textwrap.dedent(LAST_RANK)]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300) == "['b'] [0, 1]\n"


def run_rank(folder, rank):
    """One of two ranks: load what one rank saved, read five batches, save."""
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    loader = TorchLoader(parts().distribute(2, rank))
    dcp.load({"loader": loader}, checkpoint_id=f"{folder}/one")
    print(json.dumps([batch.tolist() for batch in islice(loader, 5)]))
    dcp.save({"loader": loader}, checkpoint_id=f"{folder}/two")
    check_that_only_rank_0_need_read(folder, rank)
    check_that_ranks_compare_their_files(Path(folder), rank)
    torch.distributed.destroy_process_group()


def check_that_ranks_compare_their_files(folder, rank):
    def ranks_warned(build):
        with warnings.catch_warnings(record=True, action="always") as caught:
            list(islice(TorchLoader(build()), 1))
        warned = torch.tensor(sum("different files" in str(each.message) for each in caught))
        torch.distributed.all_reduce(warned)
        return int(warned)

    def lines():
        return ckptds.read_lines("*.txt")

    def own_disks():
        return Dataset.partitioned(lambda _: lines().repeat().batch(1), 2).distribute(2, rank)

    builds = [
        lambda: lines().batch(2).distribute(2, rank),
        lambda: lines().shard(2, rank),
        lambda: Dataset.partitioned(lambda part: lines().shard(2, part).repeat().batch(1), 2).distribute(2, rank),
    ]
    (folder / str(rank)).mkdir()
    with contextlib.chdir(folder / str(rank)):
        Path("a.txt").write_text("1\n2\n")
        assert list(map(ranks_warned, builds)) == [0, 0, 0]
        Path("b.txt" if rank else "b.part").write_text("3\n4\n")
        assert list(map(ranks_warned, [*builds, lines, own_disks])) == [1, 1, 1, 0, 0]
        if rank == 0:
            TorchLoader(lines().batch(2).distribute(1, 0))
        Path("b.txt").write_text("3\n4\n")
        assert ranks_warned(builds[0]) == 0
        Path("c.txt").write_text("5\n6\n")
        assert ranks_warned(builds[0]) == 0


def check_that_only_rank_0_need_read(folder, rank):
    loader = TorchLoader(Dataset.range(20))
    for step in (0, 3, 6):  # The tensor makes rank 1 the one with less to write, whose copy would be kept.
        dcp.save({"weights": torch.zeros(9), "loader": loader}, checkpoint_id=f"{folder}/idle{step}")
        loader = TorchLoader(Dataset.range(20))
        dcp.load({"loader": loader}, checkpoint_id=f"{folder}/idle{step}")
        assert loader.position == step
        list(islice(loader, 0 if rank else 3))
    dcp.save({f"loader{rank}": loader}, checkpoint_id=f"{folder}/each")
    dcp.load({f"loader{rank}": loader}, checkpoint_id=f"{folder}/each")
    assert loader.position == (6 if rank else 9)


def test_a_distributed_checkpoint_goes_from_one_rank_to_two_and_back(tmp_path):
    loader = TorchLoader(parts())
    seen = [batch.tolist() for batch in islice(loader, 3)]
    dcp.save({"loader": loader}, checkpoint_id=tmp_path / "one")

    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, tmp_path, rank], env=environment, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        shares = [json.loads(rank.communicate(timeout=300)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    seen += [left + right for left, right in zip(*shares, strict=True)]

    loader = TorchLoader(parts())
    dcp.load({"loader": loader}, checkpoint_id=tmp_path / "two")
    seen += [batch.tolist() for batch in islice(loader, 7)]
    assert seen == [batch.tolist() for batch in parts().take(15)]


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
