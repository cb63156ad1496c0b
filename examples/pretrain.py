"""Pretrain a small language model on raw JSONL. Kill the job at any moment, and resume it on 1, 2 or 4 ranks.

    python examples/sample_corpora.py corpora
    torchrun --standalone --nproc-per-node 2 examples/pretrain.py corpora
    torchrun --standalone --nproc-per-node 1 examples/pretrain.py corpora

Three corpora are shuffled globally, tokenized in worker processes, mixed by their shares of tokens and packed. The last
fifth of the run anneals on another mixture. Each step prints a digest of the global batch, which is the same on any
number of ranks. The corpora and the run's folder may be URLs. It needs ckptds[files,torch] and tokenizers.
"""

import argparse
import functools
import hashlib
import os

import numpy as np
import torch
import torch.distributed as dist
from tokenizers import Tokenizer

import ckptds
from ckptds import Dataset
from ckptds.integrations.torch import TorchLoader

WEIGHTS = {"code": 0.5, "manual": 0.3, "notes": 0.2}  # Shares of tokens, not of documents.
ANNEALING = {"code": 0.2, "manual": 0.7, "notes": 0.1}
PARTS = 4  # This shapes the stream, so it stays fixed. The number of ranks may be anything that divides it.
ROWS = 1  # In each part's batch.
VOCABULARY, END_OF_TEXT = 50257, 50256


@functools.cache
def tokenizer():
    return Tokenizer.from_pretrained("openai-community/gpt2")


def tokenize(documents):
    encodings = tokenizer().encode_batch_fast([document["text"] for document in documents])
    return [np.array([*encoding.ids, END_OF_TEXT], np.int32) for encoding in encodings]


def shift(tokens, segments, positions):
    """Each token's label is the next one. The loss leaves out those that lie in another document."""
    return {
        "inputs": tokens[:, :-1],
        "labels": tokens[:, 1:],
        "segments": segments[:, :-1],
        "positions": positions[:, :-1],
        "loss_mask": segments[:, :-1] == segments[:, 1:],
    }


def make_dataset(args):
    tokens_per_part = args.steps * ROWS * (args.length + 1)
    corpora = {
        name: ckptds.read_jsonl(f"{args.corpora}/{name}/*.jsonl", index=f"{args.out}/{name}.index") for name in WEIGHTS
    }

    def documents(corpus, part):
        shuffled = corpus.shuffle(seed=0).shard(PARTS, part).repeat()  # One order for all parts, new in each epoch.
        return shuffled.map(tokenize, args.workers or None, executor="process", batch_size=16)

    def make_part(part):
        sources = {name: documents(corpus, part) for name, corpus in corpora.items()}
        schedule = {tokens_per_part * 4 // 5: ANNEALING}
        mixed = Dataset.sample_from_datasets(sources, WEIGHTS, seed=part, measure=len, schedule=schedule)
        return mixed.pack(args.length + 1, segments=True).batch(ROWS).map(shift)

    return Dataset.partitioned(make_part, PARTS)


class Model(torch.nn.Module):
    """One transformer block, in which a token attends to the earlier ones of its own document."""

    def __init__(self, length, width):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(VOCABULARY, width), torch.nn.Embedding(length, width)
        torch.nn.init.normal_(self.tokens.weight, std=0.02)
        self.block = torch.nn.TransformerEncoderLayer(width, 1, 4 * width, dropout=0, batch_first=True)

    def forward(self, batch):
        segments = batch["segments"]
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.block(self.tokens(batch["inputs"]) + self.positions(batch["positions"]), ~visible)
        logits = hidden[batch["loss_mask"]] @ self.tokens.weight.T
        return torch.nn.functional.cross_entropy(logits, batch["labels"][batch["loss_mask"]].long(), reduction="sum")


def gathered(tensor):
    shares = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(shares, tensor.contiguous())
    return torch.cat(shares)


def train(args):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    say = functools.partial(print, flush=True) if rank == 0 else lambda text: None
    loader = TorchLoader(make_dataset(args).distribute(world_size, rank).prefetch(2))
    torch.manual_seed(0)
    model = Model(args.length, args.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 5 * (1 - step / args.steps)))
    run = {"data": loader, "model": model, "optimizer": optimizer, "scheduler": scheduler}

    store = ckptds.CheckpointStore(args.out)
    checkpoint = store.restore(run, adapt=args.adapt)
    done = checkpoint.step if checkpoint else 0
    say(f"{'Resuming' if done else 'Starting'} at step {done} with world size {world_size}")

    replica = torch.nn.parallel.DistributedDataParallel(model)
    for step, batch in zip(range(done + 1, args.steps + 1), loader, strict=False):
        loss = replica(batch) * world_size / gathered(batch["loss_mask"].sum()[None]).sum()  # A mean over all ranks.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

        digest = hashlib.sha256(gathered(batch["inputs"]).numpy().tobytes()).hexdigest()[:16]
        say(f"step {step}  batch {digest}  loss {gathered(loss.detach()[None]).mean():.4f}")
        if step % args.save_every == 0 or step == args.steps:
            store.save(step, run, write=rank == 0)
    loader.close()
    say(f"Done. To see how much of each corpus was used: ckptds inspect {args.out}")


def parse_arguments(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", help=f"a folder that holds the folders {', '.join(WEIGHTS)}")
    parser.add_argument("--out", default="checkpoints/pretrain", help="for checkpoints and indexes (%(default)s)")
    parser.add_argument("--steps", type=int, default=1000, help="steps in all (%(default)s)")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS", help="(%(default)s)")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row (%(default)s)")
    parser.add_argument("--width", type=int, default=32, help="of the model (%(default)s)")
    parser.add_argument("--workers", type=int, default=1, help="tokenizing processes on each rank (%(default)s)")
    parser.add_argument("--adapt", action="store_true", help="resume with new weights, or with new files")
    parser.add_argument("--init-method", default="env://", help="how the ranks meet (%(default)s)")
    return parser.parse_args(words)


if __name__ == "__main__":
    args = parse_arguments()
    if "RANK" not in os.environ:
        raise SystemExit(
            f"Start this with torchrun, as in: torchrun --standalone --nproc-per-node 2 {__file__} corpora"
        )
    dist.init_process_group(
        "gloo", args.init_method, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
    )
    train(args)
    dist.destroy_process_group()
