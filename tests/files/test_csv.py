import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptds
from tests.files.formats import state_at
from tests.helpers import restored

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
        ("id;name\n1;é\n2;b\n", {}),
        ('"id";"name"\n"1";"é"\n"2";"b"\n', {}),
        ("id\tname\n1\té\n2\tb\n", {}),
        ("id|name\n1|é\n2|b\n", {}),
        ("sep=;\r\nid;name\r\n1;é\r\n2;b\r\n", {}),
        ("sep=,\nid,name\n1,é\n2,b\n", {"delimiter": ","}),
        ("sep=;\nid;name\n1;é\n2;b\n", {"delimiter": ";", "skip_rows": 1}),
        ("id,name\r1,é\r2,b\r", {}),
        ("sep=;\rid;name\r1;é\r\r2;b", {}),
        ("1;é\n2;b\n", {"column_names": ["id", "name"]}),
        ("a,a\n1,é\n2,b\n", {"column_names": ["id", "name"], "skip_rows": 1}),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(text, options, write):
    dataset = ckptds.read_csv(write(text), **options)
    for position in range(3):
        assert list(restored(dataset, state_at(dataset, position))) == ROWS[position:]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id;price, EUR\n1;2,5\n2;3,5\n", "delimiter=';'"),
        ("id;a|b\n1;a|b\n", "delimiter=';'"),
        ("Report\nid;name\n1;a\n", "delimiter=';', and skip_rows"),
        ("Report\nMarch\n\nid;name\n1;a\n", "delimiter=';', and skip_rows"),
        ("Report\nid,name\n1,a\n", "skip_rows"),
        ("Report\nMarch\nDraft\nid,name\n1,a\n", "skip_rows"),
        ("Report,\nid,name\n1,a\n", "skip_rows"),
        ("Report,,\n,,\nid,name,age\n1,a,3\n", "skip_rows"),
        ("Report, March\nid,name,age\n1,a,3\n", "skip_rows"),
        ("Report, March, draft\nid,name\n1,a\n", "skip_rows"),
        ("id,id\n1,2\n", "two columns 'id'"),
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
        {"quoting": csv.QUOTE_MINIMAL},
        {"column_names": "id"},
        {"on_error": "ignore"},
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_line_ends_inside_quotes_stay_as_they_are_among_bare_carriage_returns(encoding, write):
    dataset = ckptds.read_csv(write('"a\nb",c\r"1\n2","\u0d0a\r"\r3,4\r'.encode(encoding)))
    rows = [{"a\nb": "1\n2", "c": "\u0d0a\r"}, {"a\nb": "3", "c": "4"}]
    assert list(dataset) == rows
    assert list(restored(dataset, state_at(dataset, 1))) == rows[1:]


def test_a_tsv_file_is_split_at_tabs_unless_it_holds_a_table_with_commas(write):
    assert list(ckptds.read_csv(write("a,b\tc\n1,2\t3\n", "a.tsv"))) == [{"a,b": "1,2", "c": "3"}]
    assert list(ckptds.read_csv(write("text\nyes, no\n", "a.tsv"))) == [{"text": "yes, no"}]
    assert list(ckptds.read_csv(write("a,b\n1,2\n", "a.tsv"))) == [{"a": "1", "b": "2"}]


def test_quotes_that_may_be_text_do_not_join_rows_until_the_user_has_chosen(write):
    texts = ['"Hello', "there", 'he said"', "bye"]
    path = write("id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts)))
    with pytest.raises(ckptds.DataError, match=r"line 2: .*quoting=False.*quoting='strict'"):
        list(ckptds.read_csv(path, on_error="skip"))
    assert [row["text"] for row in ckptds.read_csv(path, quoting=False)] == texts
    strict = ckptds.unwrap_dataset(ckptds.wrap_dataset(ckptds.read_csv(path, quoting="strict")))
    assert [row["id"] for row in restored(strict, state_at(ckptds.read_csv(path), 0))] == ["0", "3"]
    assert list(ckptds.read_csv(write('id\ttext\n1\t"a\nb"\n'))) == [{"id": "1", "text": "a\nb"}]


@pytest.mark.parametrize(
    "text", ["1,2,3\n4,5,6\n", "0,1,2\n3,4,5\n", "1,1,0\n0,1,0\n", "5.1,-3e2,setosa\n4.9,3,iris\n", "1,5;2;3\n4;5;6\n"]
)
def test_numbers_without_a_header_are_refused_until_the_columns_are_named(text, write):
    with pytest.raises(ckptds.DataError, match="column_names"):
        list(ckptds.read_csv(write(text), on_error="skip"))
    assert [list(row) for row in ckptds.read_csv(write(text), column_names=list("abc"))] == [list("abc")] * 2


@pytest.mark.parametrize("text", ["0,1,2\n.5,3,8\n", "1990,2000\n1,2\n", "id,1,2\n1,2,3\n", "1,2\nyes,no\n"])
def test_columns_may_be_named_by_numbers(text, write):
    assert list(ckptds.read_csv(write(text))) == list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,name\n1,é\n2,b\n", {"column_names": ["id", "name"]}, "Leave column_names out"),
        ("id,name\n1,é\n2,b\n", {"column_names": ["id"]}, "column_names has 1 names, but the rows have 2"),
        ("sep=;\nid;name\n1;é\n2;b\n", {"delimiter": ","}, "Leave delimiter out"),
    ],
)
def test_an_option_that_the_file_contradicts_is_refused_until_it_is_left_out(text, options, message, write):
    with pytest.raises(ckptds.DataError, match=message):
        list(ckptds.read_csv(write(text), **options))
    assert list(ckptds.read_csv(write(text))) == ROWS
