import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptds
from tests.files.formats import restored, state_at

ROWS = [{"id": "1", "name": "é"}, {"id": "2", "name": "b"}]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.lists(st.text('aé ,;\t|"\n\r', max_size=4), min_size=3, max_size=3), max_size=5),
    st.sampled_from([None, ",", ";", "\t"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_the_standard_writer_wrote_comes_back_and_resumes(tmp_path_factory, rows, delimiter, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter or ",").writerows([["a", "b", "c"], *rows])
    path = tmp_path_factory.getbasetemp() / "rows.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    dataset = ckptds.read_csv(path, delimiter=delimiter)
    expected = [dict(zip("abc", row, strict=True)) for row in rows]
    for position in range(len(rows) + 1):
        assert list(restored(dataset, state_at(dataset, position))) == expected[position:]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeffid,name\r\n1,é\r\n2,b", {}),
        ("\n\nid,name\n\n1,é\n\n2,b\n\n", {}),
        (" \nid,name\n1,é\n  \n2,b\n", {}),
        ('id, name\n1, é\n2, "b"\n', {}),
        ("id,name,,\n1,é,,\n2,b,,\n", {}),
        ("id,name\r\r\n1,é\r\r\n2,b\r\r\n", {}),
        ('A "title\n\nid;name\n1;é\n2;b\n', {"delimiter": ";", "skip_rows": 2}),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(text, options, write):
    assert list(ckptds.read_csv(write(text), **options)) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id;name\n1;a\n", "delimiter=';'"),
        ("id;name\n", "delimiter=';'"),
        ('"id";"name"\n"1";"a"\n', "delimiter=';'"),
        ("id;price, EUR\n1;2,5\n2;3,5\n", "delimiter=';'"),
        ("id\tname\n1\ta, b\n", r"delimiter='\\t'"),
        ("id|name\n1|a\n", r"delimiter='\|'"),
        ("sep=;\nid;name;age\n1;a;3\n", "delimiter=';', and skip_rows"),
        ("sep=,\nid,name\n1,a\n", "delimiter=',', and skip_rows=1"),
        ("Report\nid;name\n1;a\n", "delimiter=';', and skip_rows"),
        ("Report\nMarch\n\nid;name\n1;a\n", "delimiter=';', and skip_rows"),
        ("Report\nid,name\n1,a\n", "skip_rows"),
        ("Report\nMarch\nDraft\nid,name\n1,a\n", "skip_rows"),
        ("Report,\nid,name\n1,a\n", "skip_rows"),
        ("Report,,\n,,\nid,name,age\n1,a,3\n", "skip_rows"),
        ("Report, March\nid,name,age\n1,a,3\n", "skip_rows"),
        ("Report, March, draft\nid,name\n1,a\n", "skip_rows"),
        ("id,id\n1,2\n", "two columns 'id'"),
        ("id,name\r1,a\r2,b\r", "carriage return"),
        ('id,name\n1,"a\n2,b\n', "line 2: a quote is never closed"),
        ('id,name\n1,"a\n2,"b"\n3,c\n', "line 2: text follows a closing quote"),
        ("id,name\n1,a\n2", "line 3: .*truncated"),
    ],
)
def test_a_file_that_would_be_misread_gets_a_message_even_when_errors_are_ignored(text, message, write):
    with pytest.raises(ValueError, match=message):
        list(ckptds.read_csv(write(text)).ignore_errors())


def test_one_column_and_an_index_column_are_ordinary(write):
    assert list(ckptds.read_csv(write('text\na; b\n"c, d"\ne\n'))) == [{"text": x} for x in ("a; b", "c, d", "e")]
    assert list(ckptds.read_csv(write("a;b\n1;2\n"), delimiter=",")) == [{"a;b": "1;2"}]
    assert list(ckptds.read_csv(write(",a\n0,x\n1,y\n"))) == [{"": "0", "a": "x"}, {"": "1", "a": "y"}]


def test_each_file_has_its_own_header(write):
    paths = [write("id,name\n1,é\n", "a"), write("", "b"), write("id,name", "c"), write("name,id\nb,2\n", "d")]
    assert list(ckptds.read_csv(paths)) == ROWS


def test_a_long_field_is_read_without_changing_the_standard_limit(write):
    limit = csv.field_size_limit()
    assert list(ckptds.read_csv(write("a\n" + "x" * 2 * limit))) == [{"a": "x" * 2 * limit}]
    assert csv.field_size_limit() == limit


def test_the_limit_covers_all_the_lines_of_a_row(write):
    with pytest.raises(ValueError, match=r"line 2: the row.*max_record_bytes=50"):
        list(ckptds.read_csv(write('a\n"' + "x\n" * 100 + '"\n'), max_record_bytes=50))


def test_types_convert_columns_and_survive_wrapping(write):
    types = {"a": int, "b": float, "c": bool, "d": np.uint8, "e": np.dtype("float32"), "f": np.bool_, "g": str}
    dataset = ckptds.read_csv(write("a,b,c,d,e,f,g,h\n-1,2.5,FALSE,255,0.5,1,07,08\n"), types=types)
    expected = [-1, 2.5, False, np.uint8(255), np.float32(0.5), np.True_, "07", "08"]
    for each in (dataset, ckptds.unwrap_dataset(ckptds.wrap_dataset(dataset))):
        [row] = each
        assert [(value, type(value)) for value in row.values()] == [(value, type(value)) for value in expected]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"3", "has 1 fields, but the header has 2"),
        (b"3,c,d", "has 3 fields"),
        (b'x,"c\nd"', "column 'id' holds 'x', which is not a valid uint8"),
        (b"256,c", "holds '256'"),
        (b",c", "holds ''"),
        (b'3,"c\n\xe9"', "0xe9"),
        (b'3,"c"d', "closing quote"),
    ],
)
@pytest.mark.parametrize("first", [True, False])
def test_a_bad_row_is_named_and_can_be_stepped_over_or_dropped(bad, message, first, write):
    rows = [bad, b"1,a", b"2,b"] if first else [b"1,a", bad, b"2,b"]
    dataset = ckptds.read_csv(write(b"\n".join([b"id,name", *rows, b""]), "a.csv"), types={"id": "uint8"})
    with pytest.raises(ValueError, match=rf"a.csv, line {3 - first}: .*{message}"):
        list(dataset)
    assert list(restored(dataset, state_at(dataset, 2))) == [{"id": 2, "name": "b"}]
    assert [row["name"] for row in dataset.ignore_errors()] == ["a", "b"]


@pytest.mark.parametrize(("options", "message"), [({"types": {"age": int}}, "'age'"), ({"skip_rows": 3}, "skip_rows")])
def test_options_that_do_not_fit_the_file_are_errors(options, message, write):
    with pytest.raises(ValueError, match=message):
        list(ckptds.read_csv(write("id,name\n1,a\n"), **options).ignore_errors())


@pytest.mark.parametrize(
    "options",
    [
        *({"delimiter": delimiter} for delimiter in ["", ";;", '"', 1]),
        *({"types": types} for types in [[int], {"a": len}, {"a": "complex64"}, {1: int}, {"a": []}]),
        {"skip_rows": -1},
    ],
)
def test_bad_options_are_refused_at_once(options, write):
    with pytest.raises((TypeError, ValueError), match=f"read_csv: {next(iter(options))}"):
        ckptds.read_csv(write(""), **options)


def test_a_state_compares_the_options_that_shape_the_rows(write):
    path = write("id,name\n1,é\n2,b\n")
    state = state_at(ckptds.read_csv(path), 1)
    assert list(restored(ckptds.read_csv(path, delimiter=",", types={}), state)) == ROWS[1:]
    with pytest.raises(ckptds.MismatchError, match=r"types=\{'id': 'int'\}"):
        restored(ckptds.read_csv(path, types={"id": int}), state)
