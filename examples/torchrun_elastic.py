"""Train on a mixed, shuffled, packed stream. Kill the job, and resume it on 1, 2, 3 or 6 ranks.

    torchrun --standalone --nproc-per-node 2 examples/torchrun_elastic.py
    torchrun --standalone --nproc-per-node 3 examples/torchrun_elastic.py

Each step prints a digest of the global batch, which is the same on any number of ranks. It needs ckptds[torch].
"""

import argparse
import hashlib
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from ckptds import Dataset
from ckptds.integrations.torch import TorchLoader

PARTS = 6  # This shapes the stream, so it stays fixed. The number of ranks may be anything that divides it.
VOCABULARY = 64


def counting_up(number):
    return (number + np.arange(5 + number % 40)) % 32


def counting_down(number):
    return 32 + (number - np.arange(3 + number % 7)) % 32


def make_part(part):
    """One part's share of two sources of documents: mixed, shuffled, packed into rows and batched."""
    sources = {
        "up": Dataset.range(6000).shard(PARTS, part).shuffle(seed=1).repeat().map(counting_up),
        "down": Dataset.range(900).shard(PARTS, part).shuffle(seed=2).repeat().map(counting_down),
    }
    mixed = Dataset.sample_from_datasets(sources, {"up": 0.7, "down": 0.3}, seed=part)
    return mixed.shuffle(100, seed=part).pack(33).batch(4)


def make_dataset():
    return Dataset.partitioned(make_part, PARTS)


def global_batch_digest(batch):
    shares = [torch.empty_like(batch) for _ in range(dist.get_world_size())]
    dist.all_gather(shares, batch)
    return hashlib.sha256(torch.cat(shares).numpy().tobytes()).hexdigest()[:16]


def save(state, path):
    """Replace the checkpoint in one step, so that a kill leaves either the old one or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".partial"), "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def train(steps, path, save_every):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    loader = TorchLoader(make_dataset().distribute(world_size, rank).prefetch(2))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, VOCABULARY))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    stateful = {"model": model, "optimizer": optimizer, "loader": loader}

    done = 0
    if path.exists():
        state = torch.load(path, weights_only=True)
        done = state["step"]
        for name, each in stateful.items():
            each.load_state_dict(state[name])
    if rank == 0:
        print(f"{'Resuming' if done else 'Starting'} at step {done} with world size {world_size}", flush=True)

    replica = torch.nn.parallel.DistributedDataParallel(model)
    for step, batch in zip(range(done + 1, steps + 1), loader, strict=False):
        loss = torch.nn.functional.cross_entropy(replica(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        digest, total = global_batch_digest(batch), loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}  batch {digest}  loss {total / world_size:.4f}", flush=True)
        if step % save_every == 0 or step == steps:
            state = {name: each.state_dict() for name, each in stateful.items()}  # On every rank: the loader gathers.
            if rank == 0:
                save({**state, "step": step}, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000, metavar="N", help="steps in all (default: %(default)s)")
    parser.add_argument("--checkpoint", type=Path, default="checkpoints/elastic.pt", help="(default: %(default)s)")
    parser.add_argument("--save-every", type=int, default=20, metavar="N", help="(default: %(default)s steps)")
    parser.add_argument("--init-method", default="env://", help="how the ranks meet (default: %(default)s)")
    args = parser.parse_args()
    if min(args.steps, args.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")
    if "RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --standalone --nproc-per-node 2 " + __file__)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if PARTS % world_size:
        parser.error(f"the number of ranks must divide {PARTS}, but it is {world_size}")
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=world_size)
    train(args.steps, args.checkpoint, args.save_every)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
