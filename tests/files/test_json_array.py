import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptds
from ckptds.files import json_array
from tests.files.formats import state_at
from tests.helpers import restored

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('aé\U0001f60a"\\],\n', max_size=20),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text("ab", max_size=1), values),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(VALUES, max_size=5),
    st.sampled_from([None, 2]),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "gb18030"]),
    st.sampled_from([1, 2, 7, 1000]),
)
def test_items_come_back_and_resume_wherever_reads_end(tmp_path_factory, items, indent, escaped, encoding, piece):
    path = tmp_path_factory.getbasetemp() / "items.json"
    path.write_bytes(f" {json.dumps(items, indent=indent, ensure_ascii=escaped)}\r\n".encode(encoding))
    dataset = ckptds.read_json(path, encoding=encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_array, "_PIECE", piece)
        for position in range(len(items) + 1):
            assert repr(list(restored(dataset, state_at(dataset, position)))) == repr(items[position:])


def test_every_truncation_is_an_error_and_yields_only_whole_items(write):
    items = [-12.5e30, "a\u1234", {"b": [None]}, True, 100]
    text = json.dumps(items)
    for size in range(len(text)):
        with pytest.raises(ckptds.DataError, match=r"truncated|not valid JSON"):
            list(ckptds.read_json(write(text[:size])))
        found = list(ckptds.read_json(write(text[:size]), on_error="skip"))
        assert found == items[: len(found)]
    assert len(found) == 4


@pytest.mark.parametrize("text", ["[1,]", "[1 2]", "[,1]", "[1]x", "1", "[1.]", '["\x01"]', "[" * 100_000])
def test_what_is_not_a_json_array_is_an_error(text, write):
    with pytest.raises(ckptds.DataError, match=r"data, item \d at offset \d"):
        list(ckptds.read_json(write(text)))


@pytest.mark.parametrize("values", [[{"a": 1}, {"a": 2}], [[1], [2]]])
def test_json_lines_are_refused_even_when_errors_are_skipped_and_read_jsonl_reads_them(values, write):
    path = write("".join(f"{json.dumps(value)}\n" for value in values))
    with pytest.raises(ckptds.DataError, match="use read_jsonl"):
        list(ckptds.read_json(path, on_error="skip"))
    assert list(ckptds.read_jsonl(path)) == values


def test_an_item_in_another_encoding_is_a_bad_record(write):
    path = write('["a", "café", "b"]'.encode("cp1252"))
    with pytest.raises(ckptds.DataError, match=r"item 1 .*encoding='cp1252'"):
        list(ckptds.read_json(path))
    assert list(ckptds.read_json(path).ignore_errors()) == ["a", "b"]
    assert list(ckptds.read_json(path, encoding="cp1252")) == ["a", "café", "b"]
