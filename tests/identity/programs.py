"""Programs in ordinary styles. Each makes `ds`, once to save a state and once, in another process, to restore it.

They start with `PRELUDE`. `RUN` is 0 in the first process and 1 in the second, and stands for whatever differs between
two starts of one program: the command line, the environment, the time. `HERE` is a folder that has moved in between.
"""

PRELUDE = """
import argparse, collections, dataclasses, enum, functools, json, logging, os, re, sys, threading, time, types, uuid
from pathlib import Path
import numpy as np
import ckptds
from ckptds import Dataset
TEXTS = [f"Text number {i}, with {'more ' * (i % 5)}words" for i in range(40)]
texts = Dataset.from_sequence(TEXTS)
"""

UNCHANGED = {
    "argparse": """
        parser = argparse.ArgumentParser()
        parser.add_argument("--max-len", type=int, default=9)
        parser.add_argument("--resume", action="store_true")
        args = parser.parse_args(["--resume"] * RUN)
        ds = texts.map(lambda text: text[: args.max_len]).shuffle(8).batch(4)
    """,
    "argparse, passed on whole": """
        def prepare(text, args):
            return text[: args.max_len]
        args = argparse.Namespace(max_len=9, resume=bool(RUN), run_name=uuid.uuid4().hex)
        ds = texts.map(functools.partial(prepare, args=args)).map(lambda text: prepare(text, args))
    """,
    "vars of argparse": """
        def prepare(text, options):
            return text[: options["max_len"]]
        options = vars(argparse.Namespace(max_len=9, resume=bool(RUN)))
        ds = texts.map(lambda text: prepare(text, options))
    """,
    "dataclass config": """
        @dataclasses.dataclass
        class Data:
            max_len: int = 9
        @dataclasses.dataclass
        class Config:
            data: Data = dataclasses.field(default_factory=Data)
            started: float = dataclasses.field(default_factory=time.time)
        cfg = Config()
        ds = texts.map(lambda text: text[: cfg.data.max_len])
    """,
    "dict config with get": """
        cfg = {"max_len": 9, "resume_from": "step-3" if RUN else None}
        ds = texts.map(lambda text: text[: cfg.get("max_len", 5)].ljust(cfg.get("width", 12)))
    """,
    "nested config under a local name": """
        cfg = {"data": {"max_len": 9, "seen": RUN}, "step": RUN}
        def prepare(text):
            data = cfg["data"]
            return text[: data["max_len"]]
        ds = texts.map(prepare)
    """,
    "dict with attributes": """
        class Config(dict):
            __getattr__ = dict.get
        cfg = Config(max_len=9, resume=RUN)
        ds = texts.map(lambda text: text[: cfg.max_len])
    """,
    "dict with attributes that raises": """
        class Config(dict):
            __getattr__ = dict.__getitem__
        cfg = Config(data=Config(max_len=9), resume=RUN)
        ds = texts.map(lambda text: text[: cfg.data.max_len])
    """,
    "Hydra-like config": """
        class Node:
            def __init__(self, content):
                self.__dict__["_content"] = content
            def __getattr__(self, name):
                value = self._content[name]
                return Node(value) if isinstance(value, dict) else value
        cfg = Node({"data": {"max_len": 9}, "hydra": {"run": {"dir": f"outputs/{time.time()}"}}})
        ds = texts.map(lambda text: text[: cfg.data.max_len])
    """,
    "options spread into a call": """
        def read(max_len, num_workers, cache_dir):
            return (text[:max_len] for text in TEXTS)
        options = {"max_len": 9, "num_workers": 2 + RUN, "cache_dir": str(HERE)}
        ds = Dataset.from_generator(lambda: read(**options))
    """,
    "environment": """
        os.environ.update(MAX_LEN="9", JOB_ID=str(os.getpid()))
        ds = texts.map(lambda text: text[: int(os.environ["MAX_LEN"])])
    """,
    "lazy tokenizer that has run before": """
        class Tokenizer:
            def __call__(self, text):
                return [len(word) for word in text.split()]
        _tokenizer = None
        def encode(text):
            global _tokenizer
            if _tokenizer is None:
                _tokenizer = Tokenizer()
            return _tokenizer(text)
        if not RUN:
            encode("a sanity check")
        ds = texts.map(encode).padded_batch(4)
    """,
    "lazy attribute": """
        class Encoder:
            vocabulary = None
            def __call__(self, text):
                if self.vocabulary is None:
                    self.vocabulary = {word: i for i, word in enumerate(sorted(set(" ".join(TEXTS).split())))}
                return [self.vocabulary[word] for word in text.split()]
        encoder = Encoder()
        if RUN:
            encoder("words")
        ds = texts.map(encoder).pack(16)
    """,
    "cached loader": """
        @functools.cache
        def tokenizer():
            return re.compile(r"\\w+")
        if RUN:
            tokenizer()
        ds = texts.map(lambda text: tokenizer().findall(text))
    """,
    "tokenizer for each thread": """
        local = threading.local()
        def encode(text):
            if not hasattr(local, "split"):
                local.split = re.compile(" ").split
            return local.split(text)
        if RUN:
            encode("")
        ds = texts.map(encode, 2)
    """,
    "memo that a helper fills": """
        memo = {}
        def look_up(table, word):
            if word not in table:
                table[word] = len(word)
            return table[word]
        ds = texts.map(lambda text: [look_up(memo, word) for word in text.split()])
        if RUN:
            list(ds)
    """,
    "statistics and logging": """
        stats, started, log = collections.Counter(), time.time(), logging.getLogger("data")
        def keep(text):
            stats["seen"] += 1
            log.debug("%s after %.1f s", stats, time.time() - started)
            return len(text) > 26
        ds = texts.filter(keep).shuffle(4)
    """,
    "notebook cell run twice": """
        for number in range(1 + RUN):
            exec(compile("\\n" * RUN + "def clean(text):\\n    return text.lower()", f"<cell-{number}>", "exec"))
        ds = texts.map(clean)
    """,
    "notebook that looks first": """
        LENGTH = 9 if RUN else 5
        ds = texts.map(lambda text: text[:LENGTH])
        next(iter(ds))
        LENGTH = 9
    """,
    "reformatted": """
        docstring, gap = '    "Pads."\\n' * RUN, "\\n" * RUN
        exec(f"def pad(text, width):\\n{docstring}    return str.ljust(text,{gap}width)")
        ds = texts.map(functools.partial(pad, width=60))
    """,
    "sets under another hash seed": """
        STOP = {"with", "more", "words"}
        ds = texts.map(lambda text: ({word: len(word) for word in set(text.split()) - STOP}, set(text)))
    """,
    "elements of the program's own class": """
        class Example:
            def __init__(self, text):
                self.text, self.lock, self._id = text, threading.Lock(), id(self)
        ds = texts.map(Example)
    """,
    "worker count in parts": """
        args = argparse.Namespace(j=1 + RUN)
        def part(i):
            return texts.shard(2, i).map(len, num_parallel_calls=args.j).prefetch(2 * args.j).batch(2)
        ds = Dataset.partitioned(part, 2)
    """,
    "worker count handed to a helper": """
        def read(i, count):
            return Dataset.range(i, i + 5).map(abs, count)
        count = 1 + 2 * RUN
        ds = Dataset.range(9).interleave(lambda i: read(i, count), 2)
    """,
    "other workers and read-ahead": """
        ds = texts.map(len, 3).prefetch(5).batch(4).prefetch(2) if RUN else texts.map(len).batch(4)
    """,
    "another world size": """
        ds = texts.shuffle(seed=1).map(len).batch(4).distribute(*[(2, 1), (4, 2)][RUN]).map(np.negative)
    """,
    "moved data, under a captured folder": """
        root = str(HERE)
        ds = Dataset.range(12).map(lambda i: Path(os.path.join(root, f"{i}.txt")).read_text())
    """,
    "moved data, under a relative folder": """
        args = argparse.Namespace(data_dir=os.path.relpath(HERE))
        ds = Dataset.range(12).flat_map(lambda i: ckptds.read_lines(f"{args.data_dir}/{i}.txt"))
    """,
    "moved data, as a list of Paths": """
        samples = [(path, 0) for path in sorted(HERE.glob("*.txt"))]
        ds = Dataset.from_sequence(samples).map(lambda path, label: path.read_text())
    """,
    "moved data, as a captured list": """
        files = sorted(map(str, HERE.glob("*.txt")))
        ds = Dataset.partitioned(lambda i: ckptds.read_lines(files[i::2]).repeat().batch(1), 2)
    """,
    "moved data, with the path in each element": """
        ds = Dataset.list_files(HERE / "*.txt").map(lambda path: {"at": path, "text": Path(path).read_text()}).batch(1)
    """,
    "moved data, behind a class": """
        class Folder:
            def __init__(self, root):
                self.files = sorted(root.glob("*.txt"))
            def __len__(self):
                return len(self.files)
            def __getitem__(self, i):
                return self.files[i].read_text(), self.files[i]
        ds = Dataset.from_sequence(Folder(HERE)).shuffle()
    """,
    "a warm cache": """
        cfg = {"max_len": 9, "resume": RUN}
        ds = texts.map(lambda text: dict.fromkeys("ab", np.full(cfg.get("max_len"), len(text))))
        ds = ds.cache(HERE / "cache")
        list(ds)
    """,
    "a generator over an open file": """
        lines = iter(TEXTS)
        ds = Dataset.from_generator(lambda: (line.upper() for line in lines)).shuffle(4).batch(2)
    """,
    "a generator with its own seeded generator": """
        rng = np.random.default_rng(0)
        def draw():
            for _ in range(40):
                yield rng.integers(1000)
        ds = Dataset.from_generator(draw).map(int)
    """,
    "a loader that exists already": """
        loader = iter(texts.shuffle())
        ds = Dataset.from_stateful(lambda: loader).map(len)
    """,
    "a function that seeds before it draws": """
        def noisy(i):
            np.random.seed(i)
            return np.random.rand()
        ds = Dataset.range(40).map(noisy)
    """,
}

HEAVY_UNCHANGED = {
    "a fast tokenizer": """
        ds = texts.map(lambda text: tokenizer(TEXTS)(text, truncation=True, max_length=6)).map(dict).padded_batch(4)
    """,
    "a model built on first use": """
        @functools.cache
        def model():
            net = torch.nn.Linear(1, 2)
            net.load_state_dict({"weight": torch.ones(2, 1), "bias": torch.zeros(2)})
            return net
        ds = Dataset.range(40).map(lambda i: model()(torch.tensor([float(i)])).detach().bfloat16())
    """,
    "a seeded random_split": """
        subset = torch.utils.data.random_split(TEXTS, [30, 10], torch.Generator().manual_seed(0))[0]
        ds = Dataset.from_sequence(subset).shuffle().batch(2)
    """,
    "a Hugging Face dataset, made anew": """
        lock = threading.Lock()
        table = datasets.Dataset.from_dict({"text": TEXTS})
        table = table.map(lambda row: {"n": len(row["text"])}, new_fingerprint=uuid.uuid4().hex)
        ds = Dataset.from_sequence(table.shuffle(0).flatten_indices() if RUN else table.shuffle(0)).batch(2)
    """,
    "a Hugging Face dataset, from disk": """
        if not RUN:
            table = datasets.Dataset.from_dict({"ids": [[i, i] for i in range(40)]})
            table.save_to_disk(HERE / "table", num_shards=3)
        else:
            table = datasets.load_from_disk(HERE / "table")
        ds = Dataset.from_sequence(table.with_format("torch")).shuffle()
    """,
}

# In an edited program, <<a|b>> is a in the first process and b in the second.
EDITED = {
    "a constant": "ds = texts.map(lambda text: text[:<<9|8>>])",
    "a constant that the first rows do not meet": """
        LIMIT = <<38|39>>
        ds = Dataset.range(40).filter(lambda i: i < LIMIT)
    """,
    "a threshold in a config that a helper gets": """
        def keep(i, cfg):
            return i < cfg.limit
        cfg = argparse.Namespace(limit=<<38|39>>)
        ds = Dataset.range(40).filter(lambda i: keep(i, cfg))
    """,
    "a keyword of partial": """
        def pad(text, width):
            return [width, text]
        ds = texts.map(functools.partial(pad, width=<<16|32>>))
    """,
    "a compiled regex": """
        WORD = re.compile(r"<<[a-z]+|[A-Za-z]+>>")
        ds = texts.map(lambda text: WORD.findall(text))
    """,
    "a regex in a filter": """
        WANTED = re.compile("<<Text|more>>")
        ds = texts.filter(WANTED.search).batch(3)
    """,
    "a config that a class gets": """
        class Cutter:
            def __init__(self, cfg):
                self.length = cfg.length
            def cut(self, text):
                return text[: self.length]
        cfg = argparse.Namespace(length=<<9|8>>)
        ds = texts.map(lambda text: Cutter(cfg).cut(text))
    """,
    "a class made inside the function": """
        class Cleaner:
            def clean(self, text):
                return text.<<lower|upper>>()
        ds = texts.map(lambda text: Cleaner().clean(text))
    """,
    "a Hydra-like config": """
        class Node:
            def __getattr__(self, name):
                return {"max_len": <<9|8>>}[name]
        cfg = Node()
        ds = texts.map(lambda text: text[: cfg.max_len])
    """,
    "a dict with attributes": """
        class Config(dict):
            __getattr__ = dict.get
        cfg = Config(max_len=<<9|8>>)
        ds = texts.map(lambda text: text[: cfg.max_len])
    """,
    "the environment": """
        os.environ["MAX_LEN"] = "<<9|8>>"
        ds = texts.map(lambda text: text[: int(os.environ["MAX_LEN"])])
    """,
    "what a lazy tokenizer loads": """
        NAME, _split = "<<o|e>>", None
        def encode(text):
            global _split
            if _split is None:
                _split = re.compile(globals()["NAME"]).split
            return [len(piece) for piece in _split(text)]
        ds = texts.map(encode).padded_batch(4)
    """,
    "a vocabulary file": """
        (HERE / "vocabulary.json").write_text(json.dumps({"words": <<1|2>>}))
        vocabulary = functools.cache(lambda: json.loads((HERE / "vocabulary.json").read_text()))
        ds = texts.map(lambda text: [vocabulary().get(word, 0) for word in text.split()]).pack(16)
    """,
    "a defaultdict": """
        vocabulary = collections.defaultdict(int, words=<<1|2>>)
        ds = texts.map(lambda text: [vocabulary[word] for word in text.split()]).shuffle(8).padded_batch(2)
    """,
    "a template": """
        import string
        TEMPLATE = string.Template("<<User|Human>>: $text")
        ds = texts.map(lambda text: TEMPLATE.substitute(text=text))
    """,
    "a library object's setting": """
        import textwrap
        ds = texts.map(textwrap.TextWrapper(width=<<10|20>>).wrap)
    """,
    "a list of transforms in an object": """
        class Compose:
            def __init__(self, steps):
                self.steps = collections.deque(steps)
            def __call__(self, x):
                return functools.reduce(lambda value, step: step(value), self.steps, x)
        ds = texts.map(Compose([str.strip, str.<<lower|title>>])).batch(4)
    """,
    "a base class": """
        class Base:
            def __call__(self, text):
                return text.<<lower|upper>>()
        class Cleaner(Base):
            def __call__(self, text):
                return super().__call__(text).strip()
        ds = texts.map(Cleaner())
    """,
    "a method chosen by name": """
        class Steps:
            def clean(self, text):
                return text.<<lower|upper>>()
        steps = Steps()
        ds = texts.map(lambda text: getattr(steps, "clean")(text))
    """,
    "a dataset class's items": """
        class Squares:
            def __len__(self):
                return 40
            def __getitem__(self, i):
                return np.full(2, i ** <<2|3>>)
        ds = Dataset.from_sequence(Squares()).shuffle().batch(4)
    """,
    "a dtype": """
        kind = np.<<float32|float16>>
        scale = functools.partial(np.asarray, dtype=kind)
        ds = Dataset.range(40).map(lambda i: [scale][0](i)).batch(4)
    """,
    "a dataclass that is the element": """
        @dataclasses.dataclass
        class Example:
            text: str
            weight: float = <<1.0|0.5>>
        ds = texts.map(Example)
    """,
    "the files behind the names": """
        (HERE / "1.txt").write_text("<<one|other>>")
        ds = Dataset.range(12).map(lambda i: (HERE / f"{i}.txt").read_text())
    """,
    "a generator's source": """
        rows = collections.deque(range(<<0|1>>, 50))
        ds = Dataset.from_generator(lambda: iter(rows)).shuffle(4)
    """,
    "a foreign loader's seed": """
        cfg = collections.UserDict(seed=<<0|1>>)
        class Loader:
            def __init__(self):
                self.rows, self.at = np.random.default_rng(cfg["seed"]).permutation(40), 0
            def __next__(self):
                if self.at == 40:
                    raise StopIteration
                self.at += 1
                return self.rows[self.at - 1]
            def get_state(self):
                return self.at
            def set_state(self, at):
                self.at = at
        ds = Dataset.from_stateful(Loader)
    """,
    "an augmentation": """
        noise = collections.UserDict(scale=<<0.1|0.2>>)
        ds = Dataset.range(40).random_map(lambda i, rng: i + noise["scale"] * rng.normal(), seed=0).batch(4)
    """,
    "a map on threads": """
        PATTERN = re.compile("<<e|o>>")
        ds = texts.map(lambda text: PATTERN.sub("", text), 3).prefetch(4).batch(4).prefetch(2)
    """,
    "a map after batch": """
        scale = collections.UserList([<<2|3>>])
        ds = Dataset.range(40).batch(4).map(lambda batch: batch * scale[0])
    """,
    "a collate function": """
        pad = collections.UserList([<<0|-1>>])
        ds = Dataset.range(40).batch(4, collate=lambda rows: [*rows, pad[0]])
    """,
    "a map before distribute, on a late rank": """
        PATTERN = re.compile("<<e|o>>")
        ds = texts.shuffle().map(lambda text: PATTERN.sub("", text)).batch(4).distribute(*[(2, 1), (4, 3)][RUN])
    """,
    "a map in a rank's parts": """
        PATTERN = re.compile("<<e|o>>")
        part = lambda i: texts.shard(4, i).map(lambda text: PATTERN.sub("", text)).repeat().batch(2)
        ds = Dataset.partitioned(part, 4).distribute(2, 1).take(20)
    """,
    "a map in inner datasets": """
        PATTERN = re.compile("<<e|o>>")
        ds = Dataset.range(4).interleave(lambda i: texts.shard(4, i).map(lambda text: PATTERN.sub("", text)), 2)
    """,
    "one source of a mixture": """
        PATTERN = re.compile("<<e|o>>")
        ds = Dataset.sample_from_datasets([texts, texts.map(lambda text: PATTERN.sub("", text))]).batch(8)
    """,
    "a function that now fails on the first row": """
        known = collections.UserDict({i: i for i in range(<<0|1>>, 40)})
        ds = Dataset.range(40).map(lambda i: known[i])
    """,
    "a regex before a warm cache": """
        PATTERN = re.compile("<<e|o>>")
        ds = texts.map(lambda text: PATTERN.sub("", text)).cache(HERE / "cache").shuffle()
        list(ds)
    """,
}

HEAVY_EDITED = {
    "another tokenizer": """
        encode = tokenizer(TEXTS[<<0|1>>:])
        ds = texts.map(lambda text: encode(text)["input_ids"]).padded_batch(4)
    """,
    "a tokenizer's setting": """
        encode = tokenizer(TEXTS)
        encode.truncation_side = "<<right|left>>"
        ds = texts.map(lambda text: encode(text, truncation=True, max_length=3))
    """,
    "the forward of a module": """
        class Normalise(torch.nn.Module):
            def forward(self, x):
                return x / <<255|256>>
        ds = Dataset.range(1, 40).map(torch.tensor).map(torch.nn.Sequential(Normalise())).batch(4)
    """,
    "another random_split": """
        subset = torch.utils.data.random_split(TEXTS, [30, 10], torch.Generator().manual_seed(<<0|1>>))[0]
        ds = Dataset.range(30).map(lambda i: subset[i])
    """,
    "another Hugging Face dataset behind a map": """
        table = datasets.Dataset.from_dict({"text": TEXTS}).shuffle(<<0|1>>)
        ds = Dataset.range(40).map(lambda i: table[i])
    """,
    "the last row of a Hugging Face dataset": """
        ds = Dataset.from_sequence(datasets.Dataset.from_dict({"text": [*TEXTS, "<<one|other>>"]}))
    """,
    "a Hugging Face transform": """
        table = datasets.Dataset.from_dict({"n": range(40)})
        ds = Dataset.from_sequence(table.with_transform(lambda rows: {"n": [n + <<1|2>> for n in rows["n"]]})).batch(4)
    """,
}

HEAVY_PRELUDE = """
import datasets, tokenizers, torch, transformers
datasets.disable_progress_bars()
def tokenizer(corpus):
    words = dict.fromkeys(["?", *" ".join(corpus).split()])
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model)
"""
