"""Two corpora mixed, tokenised with GPT-2's tokenizer on two cores, packed and batched."""

import importlib.util
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ckptds
from benchmarks import data, report
from benchmarks.settings import OURS, Settings
from benchmarks.timing import median_ratio, new_seed, require, settle
from ckptds import Dataset

MODEL, END_OF_TEXT = "openai-community/gpt2", "<|endoftext|>"
WEIGHTS = {"web": 0.8, "code": 0.2}
ROW, BATCH, WORKERS, TARGET = 1024, 8, 2, 1.0
_LIMIT, _QUICKER = "`encode_batch` by hand", "`encode_batch_fast` by hand"
_SHARDS, _MANY = 2, 256

Batches = Generator[Any, None, None]


def fetch_tokenizer() -> Path:
    """In another process, since this one keeps the peers offline."""
    code = f"import huggingface_hub as hub; print(hub.hf_hub_download({MODEL!r}, 'tokenizer.json'))"
    return Path(
        subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout.decode().strip()
    )


class Corpora:
    """Documents of about 2 KB. Their words are those of the tokenizer's vocabulary, drawn by Zipf's law."""

    def __init__(self, settings: Settings, documents: int) -> None:
        from tokenizers import Tokenizer

        self.folder = settings.folder / "corpora"
        self.tokenizer = Tokenizer.from_file(str(settings.tokenizer))
        self.end = self.tokenizer.token_to_id(END_OF_TEXT)
        pieces = self.tokenizer.decode_batch([[number] for number in range(self.tokenizer.get_vocab_size())])
        words = [piece for piece in pieces if piece.startswith(" ") and piece.isascii() and piece[1:].isalpha()]
        odds, rng = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1))), random.Random(0)
        self.corpus_of: dict[str, str] = {}
        for name, shard in itertools.product(WEIGHTS, range(_SHARDS)):
            sizes = [rng.randint(200, 600) for _ in range(round(documents * WEIGHTS[name] / _SHARDS))]
            texts = ["".join(rng.choices(words, cum_weights=odds, k=size)) for size in sizes]
            (self.folder / name).mkdir(parents=True, exist_ok=True)
            data.write_jsonl(self.folder / name / f"{shard}.jsonl", texts)
            self.corpus_of |= dict.fromkeys(texts, name)

    def check(self, name: str, batches: list[Any]) -> None:
        """The batches must decode to whole documents, each once, in about the mixture's shares."""
        require(all(batch.shape == (BATCH, ROW) for batch in batches), f"{name} gave a misshapen batch")
        tokens = np.concatenate(batches).ravel()
        documents = np.split(tokens, np.flatnonzero(tokens == self.end) + 1)[:-1]
        texts = self.tokenizer.decode_batch([document[:-1].tolist() for document in documents])
        require(self.corpus_of.keys() >= set(texts), f"{name} gave tokens that are no document's")
        require(len(set(texts)) == len(texts), f"{name} gave a document twice")
        share = statistics.mean(self.corpus_of[text] == "web" for text in texts)
        require(abs(share - WEIGHTS["web"]) < 2 / len(texts) ** 0.5, f"{name} drew {share:.0%} from the first corpus")


def _texts(folder: Path) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            yield from (json.loads(line)["text"] for line in file)


def by_hand(method: str, corpora: Corpora, seed: int) -> Batches:
    """The tokenizer spreads each call over all cores."""
    rng, sources, full = random.Random(seed), [_texts(corpora.folder / name) for name in WEIGHTS], BATCH * ROW
    held: list[int] = []
    while texts := list(map(next, rng.choices(sources, list(WEIGHTS.values()), k=_MANY))):
        for encoding in getattr(corpora.tokenizer, method)(texts):
            held += encoding.ids
            held.append(corpora.end)
            if len(held) >= full:
                yield np.array(held[:full], np.int32).reshape(BATCH, ROW)
                del held[:full]


def _tokenize(tokenizer: Any, end: int, documents: list[dict[str, Any]]) -> list[Any]:
    encodings = tokenizer.encode_batch_fast([document["text"] for document in documents])
    return [np.array([*encoding.ids, end], np.int32) for encoding in encodings]


def ours(corpora: Corpora, seed: int) -> Batches:
    def documents(name: str) -> Dataset[Any]:
        return Dataset.list_files(f"{corpora.folder}/{name}/*.jsonl").interleave(ckptds.read_jsonl, _SHARDS).repeat()

    mixture = Dataset.sample_from_datasets({name: documents(name) for name in WEIGHTS}, WEIGHTS, seed=seed)
    tokenize = partial(_tokenize, corpora.tokenizer, corpora.end)
    with iter(mixture.map(tokenize, WORKERS, executor="process", batch_size=64).pack(ROW).batch(BATCH)) as it:
        yield from it


def zephon(corpora: Corpora, seed: int) -> Batches:
    import zephon.io
    import zephon.work
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=corpora.tokenizer, eos_token=END_OF_TEXT)
    sources = [zephon.io.Dataset.from_path(name, str(corpora.folder / name)) for name in WEIGHTS]
    pipeline = zephon.Pipeline(zephon.work.StaticMixtureWorkSource(sources, WEIGHTS, chunk_size=1024, seed=seed))
    pipeline = pipeline.tokenize(
        tokenizer, field="text", add_attention_mask=False, special_tokens="eos", parallelism=WORKERS
    )
    pipeline = pipeline.pack_flat(ROW, algorithm="wrap", emit_positions=False).batch(BATCH)
    with closing(iter(pipeline.options(runner="process"))) as it:  # Its other runners take more CPU here.
        yield from (np.array([row.payload["input_ids"] for row in batch.records], np.int32) for batch in it)


def _rate(name: str, make: Callable[[Corpora, int], Batches], corpora: Corpora, margin: int, count: int) -> float:
    """Tokens a second. Batches come in bursts, so this is the slope of a line through all their times."""
    settle()
    with closing(make(corpora, new_seed())) as stream:
        arrivals = [(time.perf_counter(), batch) for batch in itertools.islice(stream, margin + count)]
    require(len(arrivals) == margin + count, f"{name} gave {len(arrivals)} batches")
    corpora.check(name, [batch for _, batch in arrivals])
    return BATCH * ROW / statistics.linear_regression(range(count), [at for at, _ in arrivals[margin:]]).slope


def measure(settings: Settings) -> str:
    margin, count = settings.scaled(30), settings.scaled(150, least=2)
    corpora = Corpora(settings, 40 * (margin + count) + 1000)  # A batch takes about 20, and all contenders read ahead.
    rate = partial(_rate, corpora=corpora, margin=margin, count=count)
    absence = settings.absence("Zephon") or (None if importlib.util.find_spec("transformers") else "not installed")
    contenders = {_QUICKER: partial(by_hand, "encode_batch_fast"), OURS: ours} | ({} if absence else {"Zephon": zephon})
    limits: list[float] = []
    pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for turn in range(min(settings.pairs, 5)):
        limits.append(rate(_LIMIT, partial(by_hand, "encode_batch")))
        for name, make in contenders.items():
            if name == OURS or turn < 3:
                pairs[name].append((rate(name, make), limits[-1]))
    rows = [[_LIMIT, report.figure(statistics.median(limits)), "", ""]]
    for name, each in pairs.items():
        share, shares = median_ratio(each), [own / limit for own, limit in each]
        tokens = report.figure(statistics.median(own for own, _ in each))
        verdict = report.target(f"{TARGET:.2f}", share >= TARGET) if name == OURS else ""
        rows.append([name, tokens, f"{share:.2f} ({min(shares):.2f} to {max(shares):.2f})", verdict])
    if absence:
        rows.append(["Zephon", absence, "", ""])
    return report.table(["Two corpora", "Tokens a second", "Share of the limit, and its range", "Target"], rows)
