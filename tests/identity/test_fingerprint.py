import functools
import operator

import numpy as np
import pytest

from ckptds.identity.fingerprint import Fingerprint, fingerprint
from tests.helpers import run_python

FORMAT_1 = {
    "def f(x): return x * 3": "37b24cc7416d5145",
    "def f(x): return {'ids': x[:5], 'labels': x['y'][1:]}": "9aee6ea4f20a4b1a",
    "config = {'k': 2, 'rank': 1}\nf = lambda x: x * config['k'] - 1": "9e8a57e6666f5c02",
    "config = {'k': 2, 'rank': 1}\nf = lambda x: config.get('k')": "152ffd8fa48a70c7",
    "root, workers = '/data', 4\nf = lambda ds: ds.map(root, num_parallel_calls=workers)": "3583b34d900bd6e1",
    "tok = None\ndef f(x):\n global tok\n if tok is None: tok = abs\n return [tok(y) for y in x]": "9df6d268d5b1e19a",
    "class C:\n k = 2\n def __call__(s, x): return x * s.k\nf = C()": "63f891b6e7ce0c18",
    "import pathlib\nfiles = [pathlib.PurePosixPath('a')]\nf = lambda i: files[i]": "5e6cea36d45c093b",
}
"""Outlines as ckptds 0.1.0 computes them."""


def define(source):
    namespace = {"np": np, "functools": functools, "operator": operator, "__name__": "script"}
    exec(source, namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    "template",
    [
        "f = lambda x: x + {}",
        "f = lambda x: x < 1 if {} == 1 else x > 1",
        "f = lambda x: [y * {} for y in x]",
        "k = {}\ndef f(x): return x * k",
        "def make(k): return lambda x: x * k\nf = make({})",
        "def f(x, k={}): return x * k",
        "def f(x, *, k={}): return x * k",
        "vocab = {{'a': {}}}\ndef f(x):\n x['ids'] = vocab[x['word']]\n return x",
        "table = np.full(3, {})\nf = lambda x: table[x]",
        "def helper(x): return x * {}\nf = lambda x: helper(x)",
        "steps = [lambda x: x * {}]\nf = lambda x: steps[0](x)",
        "f = functools.partial(operator.mul, {})",
        "f = operator.itemgetter({})",
        "f = {{'a': {}}}.get",
        "f = functools.partial(lambda x, k: x * k, k={})",
        "f = functools.partial(lambda x, **options: (x, options), k={})",
        "config = {{'k': {}}}\nf = lambda x: x * config['k']",
        "class C:\n fill, k = 0, {}\n def __call__(s, x): return x * s.k + s.fill\nf = C()",
        "class C:\n __slots__ = 'k'\nc = C()\nc.k = {}\nf = lambda x: x * c.k",
        "class C:\n n = {}\n k = property(lambda s: s.n)\nc = C()\nf = lambda x: x * c.k",
        "import enum\nmode = enum.Enum('Mode', 'A B')({})\nf = lambda x: (x, mode)",
        "kind = np.dtype('i{}')\nf = lambda x: x.astype(kind)",
        "part = slice({})\nf = lambda x: x[part]",
        "vocab = dict.fromkeys(range(50_000), 0) | {{777: {}}}\nf = lambda x: vocab[x]",
        "from ckptds import Dataset\ninner = Dataset.range({})\nf = lambda _: inner",
        "from ckptds import Dataset\nby = {{'a': Dataset.range(3).map(lambda x: x * {})}}\nf = lambda key: by[key]",
        "class C: pass\nconfig = C()\nconfig.k = {}\nf = lambda x: x * config.k",
        "class C:\n def __init__(s, k): s.k = k\n def __call__(s, x): return s.go(x)\n def go(s, x): return x * s.k\n"
        "f = C({})",
        "@functools.lru_cache\ndef f(x): return x * {}",
        "def g(x, width): return [width, x]\nf = functools.partial(g, width={})",
        "cfg = {{'k': {}}}\nf = lambda x: x > cfg.get('k', 0)",
        "cfg = {{'k{}': 0}}\nf = lambda x: x if 'k1' in cfg else 0",
        "class C(dict): __getattr__ = dict.get\ncfg = C(k={})\nf = lambda x: x > cfg.k",
        "class C: k = {}\ncfg = C()\ndef keep(x, c): return x > c.k\nf = lambda x: keep(x, cfg)",
        "cfg = {{'k': {}}}\ndef keep(x, *, c): return x > c['k']\nf = lambda x: keep(x, c=cfg)",
        "k = {}\ndef keep(x, *limits): return x > limits[0]\nf = lambda x: keep(x, k)",
        "stop = {{{}}}\ndef keep(x, s): return x not in s\nf = lambda x: keep(x, stop)",
        "cfg = {{'d': {{'k': {}}}}}\ndef f(x):\n d = cfg['d']\n return x > d['k']",
        "options = {{'ndigits': {}}}\nf = lambda x: round(x, **options)",
        "workers = {}\nf = lambda x: x % workers == 0",
        "k = {}\ndef f(x):\n print(k)\n return x > k",
        "k = [{}]\nf = lambda x: list(map(abs, k))",
        "k = {}\nf = lambda x: x.map(functools.partial(operator.mul, k), 4)",
        "files = ['/data/{}.txt']\nf = lambda i: files[i]",
        "language = 'en{}'\nf = lambda x: x['language'] == language",
        "args = {{'timeout': {}}}\nf = lambda x: min(x, args['timeout'])",
        "args = {{'num_workers': {}}}\nf = lambda x: x % (args['num_workers'] or 1) == 0",
        "args = {{'split_secret': 's{}'}}\nf = lambda x: hash(args['split_secret'] + x)",
    ],
)
def test_an_edit_is_noticed_and_a_redefinition_is_not(template):
    first, same, edited = (fingerprint(define(template.format(value))) for value in (1, 1, 2))
    assert first.matches(same)
    assert not first.matches(edited)


@pytest.mark.parametrize(
    "source",
    [
        "seen = []\ndef f(x): seen.append(x)",
        "calls = [0]\ndef f(x): calls[0] += 1",
        "stats = {'n': 0, 'all': []}\ndef f(x): stats['all'].append(x)",
        "calls = 0\ndef f(x):\n global calls\n calls += 1",
        "def make():\n n = 0\n def f(x):\n  nonlocal n\n  n += 1\n return f\nf = make()",
        "def f(x, memo={}): return memo.setdefault(x, len(memo))",
        "seen = []\ndef note(x): seen.append(x)\ndef f(x):\n note(x)\n return len(seen)",
        "class C:\n n = 0\n def __call__(s, x): s.n += 1\nf = C()",
        "class C:\n n = 0\n def bump(s): s.n += 1\n def __call__(s, x): return s.bump(), s.n\nf = C()",
        "class C: n = 0\nc = C()\ndef f(x): c.n += 1",
        "f = functools.partial(lambda log, x: log.append(x), [])",
        "f = [].append",
        "import collections\ncounts = collections.defaultdict(int)\nf = lambda x: counts[x]",
        "class C:\n k = functools.cached_property(lambda s: 2)\n def __call__(s, x): return x * s.k\nf = C()",
        "n = 0\ndef bump():\n global n\n n += 1\nf = lambda x: (bump(), n)",
        "log = {'a': [], 'k': 1}\nf = lambda x: (log[x and 'a'].append(x), len(log), log['a'])",
        "tok = None\nclass T:\n def __call__(s, x): return x\ndef f(x):\n global tok\n if tok is None: tok = T()\n"
        " return tok(x)",
        "class C:\n tok = None\n def __call__(s, x):\n  s.tok = s.tok or (lambda y: y)\n  return s.tok(x)\nf = C()",
        "held = {}\ndef f(x):\n if 'tok' not in held: held['tok'] = abs\n return held['tok'](x)",
        "memo = {}\ndef look(table, x): table[x] = x\nf = lambda x: look(memo, x)",
        "memo = {}\ndef f(x):\n table = memo\n table[x] = table.get(x, 0) + 1",
        "def f(x, memo={}): memo[x] = x",
    ],
)
def test_what_a_function_changes_as_it_runs_is_left_out(source):
    function = define(source)
    before = fingerprint(function)
    function(1), function(2)
    assert fingerprint(function).matches(before)


@pytest.mark.parametrize(
    "template",
    [
        "config = {{'k': 2, 'rank': {}}}\nf = lambda x: x * config['k']",
        "import collections\nconfig = collections.namedtuple('C', 'k rank')(2, {})\nf = lambda x: x * config.k",
        "import types\nconfig = types.SimpleNamespace(k=2, rank={})\nf = lambda x: x * config.k",
        "config = {{'k': 2, 'rank': {}}}\nf = lambda x: x * config.get('k') + config.get('absent', 3)",
        "config = {{'d': {{'k': 2, 'rank': {}}}}}\nf = lambda x: x * config.get('d', {{}}).get('k')",
        "config = {{'k': 2, 'rank': {}}}\ndef g(x, c): return x * c['k']\nf = lambda x: g(x, config)",
        "config = {{'k': 2, 'rank': {}}}\nf = lambda x: x if 'k' in config else 0",
        "class C(dict): __getattr__ = dict.get\nconfig = C(k=2, rank={})\nf = lambda x: x * config.k",
        "class C(dict): __getattr__ = dict.__getitem__\nconfig = C(k=2, rank={})\nf = lambda x: x * config.k",
        "n = {}\nf = lambda ds: ds.map(abs, num_parallel_calls=n).batch(2)",
        "n = {}\nf = lambda ds: ds.shuffle(3).map(abs, n + 1).prefetch(2 * n)",
        "n = {}\nf = lambda ds: ds.map(list, batch_size=n)",
        "n = {}\ndef part(i, count): return i.map(abs, count)\nf = lambda i: part(i, n)",
        "options = {{'batch_size': 2, 'num_workers': {}}}\nf = lambda: dict(**options)",
        "args = {{'workers': {}}}\nf = lambda ds: ds.map(abs, args['workers'] or None)",
        "args = {{'secret': '{}'}}\ndef f(read):\n    keys = {{'secret': args['secret']}}\n    return read(keys)",
        "workers = {}\nf = lambda ds: ds.map(abs, workers or None)",
        "size = {}\nf = lambda read: read(max_record_bytes=size)",
        "cache = [None, 'a', None][{} % 3]\nf = lambda read: read(cache_dir=cache)",
        "where = '/scratch/{}/data'\nf = lambda name: open(f'{{where}}/{{name}}')",
        "import os\nwhere = 'data{}'\nf = lambda name: open(os.path.join(where, name))",
        "DATA_DIR = 'data{}'\nf = lambda name: DATA_DIR + name",
        "files = [('/scratch/{}/a.jpg', 0)]\nf = lambda i: files[i]",
        "import time\nstart = {}\nf = lambda x: print(f'{{time.time() - start:.1f}}') or x",
    ],
)
def test_settings_that_cannot_shape_the_results_are_left_out(template):
    assert fingerprint(define(template.format(0))).matches(fingerprint(define(template.format(1))))


@pytest.mark.parametrize("other", ["lambda b, a: a - b", "lambda a, b, c: a - b", "lambda a, *b: a - b"])
def test_other_parameters_are_noticed_on_any_python(other):
    elsewhere = fingerprint(define("f = lambda a, b: a - b"))._replace(python="3.0")
    assert not fingerprint(define(f"f = {other}")).matches(elsewhere)


def test_comments_docstrings_and_line_numbers_are_left_out():
    edited = '\n\ndef f(x):\n """Adds."""\n # One.\n return (x\n  + 1)'
    assert fingerprint(define("def f(x): return x + 1")).matches(fingerprint(define(edited)))


@pytest.mark.parametrize(
    "template",
    [
        "def f(a, b): return max(a,{}b)",
        "def f(a, b): return ({}a if b{}else b)",
        "{}def f(x):\n class Inner: k = 2\n return Inner.k * x",
    ],
)
def test_the_layout_in_lines_is_left_out(template):
    first, wrapped = (
        fingerprint(define(template.replace("{}", gap))) for gap in ("" if template[0] == "{" else " ", "\n")
    )
    assert first.matches(wrapped)


@pytest.mark.parametrize(("source", "outline"), FORMAT_1.items())
def test_what_format_1_recorded_on_python_3_11_still_matches(source, outline):
    here = fingerprint(define(source))
    assert here.matches(Fingerprint(here.name, outline, "", "another", False))
    assert not here.matches(Fingerprint(here.name, outline[::-1], "", "another", False))


def test_a_function_that_cannot_be_looked_at_is_known_by_its_name():
    source = "class Proxy:\n def __getattr__(s, name): raise KeyError(name)\n def __call__(s, x): return x\nf = Proxy()"
    assert fingerprint(define(source)).name == "Proxy"


def test_another_python_compares_all_but_the_bytecode():
    here = fingerprint(define("f = lambda x: x + 1"))
    elsewhere = here._replace(python="3.0", code="other", steps="other")
    assert here.matches(elsewhere)
    assert not fingerprint(define("f = lambda x: x - 1")).matches(elsewhere)


def test_the_same_program_in_a_new_process_is_never_warned(tmp_path):
    code = """
        import json, pathlib, re, sys, threading
        from ckptds import Dataset

        class Source:
            def __len__(self): return 9
            def __getitem__(self, i): return "abcdefghi"[i]

        STOP, lock, pattern, path = {"a", "e", "i"}, threading.Lock(), re.compile("b"), pathlib.Path(sys.argv[1])
        ranks = {word: ord(word) for word in STOP}
        ds = Dataset.from_sequence(Source()).filter(lambda x: x not in STOP and x not in {"x", "y", "z"})
        it = iter(ds.map(lambda x: lock and json.dumps([pattern.sub("", x), ranks.get(x)])))
        if path.exists():
            it.restore_state(path.read_bytes())
        print(next(it), end="")
        path.write_bytes(it.save_state())
    """
    printed = [run_python(code, tmp_path / "state", hash_seed=seed) for seed in (1, 2, 3)]
    assert printed == ['["", null]', '["c", null]', '["d", null]']
