import contextlib
import json
import random
import sys

import pytest

import ckptds
from ckptds.files import jsonl
from tests.files.formats import state_at
from tests.helpers import restored


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_marks_line_ends_and_blank_lines_are_ordinary(encoding, write):
    dataset = ckptds.read_jsonl(write('\ufeff\r\n{"a": "é\u2028"}\r\n \t\n\nnull\n\ufeff [1] \n\n2'.encode(encoding)))
    values = [{"a": "é\u2028"}, None, [1], 2]
    for position in range(5):
        assert list(restored(dataset, state_at(dataset, position))) == values[position:]


@pytest.mark.parametrize("bad", [b"{oops}", b"1 2", b'"\xff"', b"[" * 100_000, b"1" * 5000], ids=lambda bad: bad[:6])
def test_a_bad_line_is_named_and_can_be_stepped_over_or_dropped(bad, write):
    dataset = ckptds.read_jsonl(write(b"1\n\n" + bad + b"\n2\n3\n", "a.jsonl"))
    iterator = iter(dataset)
    assert next(iterator) == 1
    with pytest.raises(ValueError, match=r"a.jsonl, line 3: "):
        next(iterator)
    iterator.advance(1)
    assert list(iterator) == [2, 3]
    dropping = dataset.ignore_errors()
    for position in range(4):
        assert list(restored(dropping, state_at(dropping, position))) == [1, 2, 3][position:]


def test_a_last_line_that_is_cut_off_is_never_dropped(write):
    with pytest.raises(ValueError, match=r"line 2: .*truncated"):
        list(ckptds.read_jsonl(write('{"a": 1}\n{"a": ')).ignore_errors())


def test_bare_carriage_returns_get_a_message(write):
    with pytest.raises(ValueError, match="carriage return"):
        list(ckptds.read_jsonl(write("1\r2\r")))


ITEMS = [{"a": 1}, {"a": [2]}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a"])
@pytest.mark.parametrize("text", [json.dumps(ITEMS), json.dumps(ITEMS, indent=2), '[{"a": 1},\n{"a": [2]}]\n'])
def test_one_json_array_is_refused_even_when_errors_are_skipped_and_read_json_reads_it(name, text, write):
    with pytest.raises(ckptds.DataError, match=r"read_json\."):
        list(ckptds.read_jsonl(write(text, name), on_error="skip"))
    assert list(ckptds.read_json(write(text, name))) == ITEMS


def test_lines_that_are_arrays_are_ordinary(write):
    line = json.dumps(ITEMS) + "\n"
    assert list(ckptds.read_jsonl(write(line * 2, "a.json"))) == [ITEMS, ITEMS]
    assert list(ckptds.read_jsonl(write(line, "a.jsonl"))) == [ITEMS]
    assert list(ckptds.read_jsonl(write("[1,\n[2]\n"), on_error="skip")) == [[2]]


AWKWARD = [
    "[NaN, Infinity, -Infinity, 1e999, -1e999, 1e-999]",
    "[18446744073709551616, -9223372036854775809, " + "9" * 400 + "]",
    "[-0, -0.0, 0e0, 1E2, 1.0, 5e-324, 2.4703282292062327e-324, 1.7976931348623159e308, 9007199254740993.0]",
    r'["\ud800", "\udc00\ud800", "\ud800x", "\ud83d\ude00", "\ud83d\u0041", "\u0000", {"\udfff": 1}]',
    '{"a": 1, "b": 2, "a": 3}',
]


@pytest.fixture(params=["msgspec", "the standard parser"])
def either_parser(request, monkeypatch):
    if request.param != "msgspec":
        monkeypatch.setitem(sys.modules, "msgspec", None)
    jsonl._quick_parse.cache_clear()
    yield
    jsonl._quick_parse.cache_clear()


def test_values_and_refusals_are_those_of_the_standard_parser(either_parser, write):
    rng = random.Random(0)
    lines = [*AWKWARD, *(json.dumps(item) for line in AWKWARD[:4] for item in json.loads(line))]
    lines += [f"{rng.getrandbits(70)}.{rng.getrandbits(40)}e{rng.randint(-350, 300)}" for _ in range(2000)]
    pieces = [*'[]{}",:\\-+.eE0 19\t\x0c\x00\x7fé', "true", "null", "\\u", "d800", '"a"']
    lines += ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(20_000)]
    expected = [0]
    for line in lines:
        with contextlib.suppress(ValueError):
            expected.append(json.loads(line))
    found = ckptds.read_jsonl(write("\n".join(["0", *lines, ""])), on_error="skip")
    assert list(map(ascii, found)) == list(map(ascii, expected))
