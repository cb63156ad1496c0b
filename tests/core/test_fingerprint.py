import functools
import operator

import numpy as np
import pytest

from ckptds.core.fingerprint import fingerprint
from tests.helpers import run_python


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
    ],
)
def test_settings_that_a_function_does_not_read_are_left_out(template):
    assert fingerprint(define(template.format(0))).matches(fingerprint(define(template.format(1))))


@pytest.mark.parametrize("other", ["lambda b, a: a - b", "lambda a, b, c: a - b", "lambda a, *b: a - b"])
def test_other_parameters_are_noticed_on_any_python(other):
    elsewhere = fingerprint(define("f = lambda a, b: a - b"))._replace(python="3.0")
    assert not fingerprint(define(f"f = {other}")).matches(elsewhere)


def test_comments_docstrings_and_line_numbers_are_left_out():
    edited = '\n\ndef f(x):\n """Adds."""\n # One.\n return (x\n  + 1)'
    assert fingerprint(define("def f(x): return x + 1")).matches(fingerprint(define(edited)))


def test_another_python_compares_all_but_the_bytecode():
    here = fingerprint(define("f = lambda x: x + 1"))
    elsewhere = here._replace(python="3.0", code="other")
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
