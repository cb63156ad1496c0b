"""On two real processes, in a plain loop and under Lightning, and from there on one."""

import json
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils import data

from ckptds import CheckpointStore, CheckpointWarning
from ckptds.integrations.torch import DataLoader
from tests.integrations.dataloader.subjects import Noisy
from tests.integrations.ranks import on_two_ranks
from tests.integrations.test_lightning import SaveEverywhere, fit

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def index_and_noise(samples):
    return torch.tensor([index + noise / 3 for index, noise in samples], dtype=torch.float64)


def loop(folder, world, rank):
    """It saves after the second step, and returns the batches."""
    sampler = data.DistributedSampler(range(12), world, rank)
    loader, seen = DataLoader(Noisy(12), 4 // world, sampler=sampler, collate_fn=index_and_noise), []
    store = CheckpointStore(folder / "loop")
    store.restore({"data": loader})
    for epoch in range(loader.epoch, 2):
        sampler.set_epoch(epoch)
        for batch in loader:
            seen.append(batch.tolist())
            if (epoch, loader.position) == (0, 2):
                store.save(2, {"data": loader}, write=rank == 0)
        if world > 1:
            torch.distributed.barrier()
    return seen


def lightning(world, checkpoint=None, **options):
    """On two devices Lightning adds the sampler."""
    order = {"shuffle": True} if world > 1 else {"sampler": data.DistributedSampler(range(12), 1, 0)}
    loader = DataLoader(Noisy(12), 4 // world, collate_fn=index_and_noise, **order)
    options |= {"devices": world, "strategy": "ddp" if world > 1 else "auto", "max_epochs": 2}
    return [batch for _, _, batch in fit(loader, checkpoint, **options).seen]


def main(folder, rank):
    warnings.simplefilter("error", CheckpointWarning)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=2)
    torch.manual_seed(rank)
    found = {"loop": loop(folder, 2, rank), "loop resumed": loop(folder, 2, rank)}
    found["lightning"] = lightning(2, callbacks=[SaveEverywhere(folder)])
    found["lightning resumed"] = lightning(2, folder / "2.ckpt")
    if rank == 0:  # As for validation. It must not wait for the other rank.
        found["alone"] = list(DataLoader(range(4), 2, collate_fn=sum))
    (folder / f"rank{rank}.json").write_text(json.dumps(found))
    torch.distributed.barrier()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    arguments = ["-m", "tests.integrations.dataloader.test_two_ranks"]
    return on_two_ranks(arguments, folder, lambda rank: {"LOCAL_RANK": rank})


def steps(ranks, name):
    return [sorted(left + right) for left, right in zip(*(rank[name] for rank in ranks), strict=True)]


@pytest.mark.parametrize("name", ["loop", "lightning"])
def test_the_ranks_share_each_epoch_and_resume_from_rank_zeros_state(ranks, name):
    samples = [sample for step in steps(ranks, name) for sample in step]
    assert sorted(map(int, samples[:12])) == sorted(map(int, samples[12:])) == list(range(12))
    assert len(set(samples)) == 24
    for rank in ranks:
        assert rank[f"{name} resumed"] == rank[name][2:]


def test_one_rank_alone_may_read_a_loader(ranks):
    assert ranks[0]["alone"] == [1, 5]


def test_a_loop_goes_on_with_the_same_steps_on_one_process(ranks, folder):
    assert list(map(sorted, loop(folder, 1, 0))) == steps(ranks, "loop")[2:]


def test_lightning_goes_on_with_the_same_steps_on_one_device(ranks, folder):
    assert list(map(sorted, lightning(1, folder / "2.ckpt"))) == steps(ranks, "lightning")[2:]


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["LOCAL_RANK"]))
