"""Mix two corpora by weight, then shuffle, tokenise, pack and batch them, and resume exactly after any batch.

    python examples/mixture.py --steps 5      # prints batches 1 to 5
    python examples/mixture.py --steps 10     # a new process goes on with 6 to 10

The corpora are JSONL shards, which may be compressed, and Parquet shards, each with a "text" field. Given none, it
makes two small ones. It needs the files extra: pip install 'ckptds[files]'
"""

import argparse
import gzip
import json
import random
import zlib
from pathlib import Path

import numpy as np

import ckptds
from ckptds import CheckpointStore, Dataset

END_OF_TEXT = 256


def tokenise(document: dict[str, str]) -> np.ndarray:
    """One token a byte. A real tokenizer goes here."""
    return np.array([*document["text"].encode(), END_OF_TEXT], np.int32)


def pipeline(web: str, books: str) -> Dataset:
    sources = {
        "web": ckptds.read_jsonl(web).repeat(),
        "books": ckptds.read_parquet(books, columns=["text"]).repeat(),
    }
    mixture = Dataset.sample_from_datasets(sources, {"web": 0.7, "books": 0.3}, seed=1)
    return mixture.shuffle(1000, seed=2).map(tokenise).pack(512).batch(8)


def make_corpora(folder: Path) -> tuple[str, str]:
    """Write the same made-up shards on every run, and return a glob for each corpus."""
    import pyarrow
    import pyarrow.parquet

    rng = random.Random(0)

    def documents(words: str, longest: int) -> list[dict[str, str]]:
        return [{"text": " ".join(rng.choices(words.split(), k=rng.randint(1, longest)))} for _ in range(400)]

    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(3):
        lines = "".join(json.dumps(document) + "\n" for document in documents("click here for news and offers", 40))
        (folder / f"web-{shard}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
        table = pyarrow.Table.from_pylist(documents("once upon a time the sea was calm", 200))
        pyarrow.parquet.write_table(table, folder / f"books-{shard}.parquet", row_group_size=100)
    return str(folder / "web-*.jsonl.gz"), str(folder / "books-*.parquet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--web", metavar="GLOB", help="JSONL shards")
    parser.add_argument("--books", metavar="GLOB", help="Parquet shards")
    parser.add_argument("--steps", type=int, default=10, help="stop after this batch (default: %(default)s)")
    parser.add_argument("--checkpoints", type=Path, default="mixture-run", metavar="DIR", help="default: %(default)s")
    args = parser.parse_args()
    if bool(args.web) != bool(args.books):
        parser.error("give both --web and --books, or neither")
    web, books = (args.web, args.books) if args.web else make_corpora(args.checkpoints / "corpora")

    store = CheckpointStore(args.checkpoints)
    with iter(pipeline(web, books)) as batches:
        if store.restore(batches):
            print(f"resuming after batch {batches.position}")
        while batches.position < args.steps:
            batch = next(batches)
            size = len(batches.save_state())
            print(f"batch {batches.position}: shape {batch.shape}, crc {zlib.crc32(batch):08x}, state {size} bytes")
            store.save(batches.position, batches)


if __name__ == "__main__":
    main()
