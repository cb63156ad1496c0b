import pytest

import ckptds
from tests.files.formats import restored, state_at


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


@pytest.mark.parametrize(("text", "message"), [('[\n {"a": 1}\n]\n', "one whole value"), ("1\r2\r", "carriage return")])
def test_other_layouts_of_json_get_a_message(text, message, write):
    with pytest.raises(ValueError, match=message):
        list(ckptds.read_jsonl(write(text)))
