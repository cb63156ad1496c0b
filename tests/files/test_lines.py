import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptds
from tests.files.formats import state_at
from tests.helpers import restored

# Other line separators, and characters whose UTF-16 holds the byte of a line feed.
LINES = st.lists(st.text("aé \t\x0b\x1c\x85\u2028\u010a\u0a05\u4e00\U0001f60a", max_size=5), max_size=6)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "gb18030"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(LINES, st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_lines_come_back_and_resume_in_any_encoding(tmp_path_factory, lines, encoding, end, closed):
    text = "".join(line + end for line in lines)
    path = tmp_path_factory.getbasetemp() / "lines.txt"
    path.write_bytes((text if closed or lines[-1:] == [""] else text.removesuffix(end)).encode(encoding))
    dataset = ckptds.read_lines(path, encoding=encoding)
    for position in range(len(lines) + 1):
        assert list(restored(dataset, state_at(dataset, position))) == lines[position:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_settles_the_encoding_of_each_file(encoding, write):
    path = write("\ufeffé\r\nb".encode(encoding))
    assert list(ckptds.read_lines([path, write("\ufeff", "empty"), path])) == ["é", "b"] * 2


def test_a_carriage_return_inside_a_line_is_data(write):
    assert list(ckptds.read_lines(write("a\rb\r\r\nc\rd"))) == ["a\rb\r", "c\rd"]


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"a\rb\rc\r", "bare carriage return"), ("ab\n".encode("utf-16-le"), "looks like UTF-16")],
)
def test_a_file_that_would_be_misread_gets_a_message(data, message, write):
    with pytest.raises(ValueError, match=message):
        list(ckptds.read_lines(write(data)))


def test_an_undecodable_line_is_named_and_can_be_stepped_over_or_dropped(write):
    path = write("a\ncafé\nb\n".encode("cp1252"), "old.txt")
    iterator = iter(ckptds.read_lines(path))
    assert next(iterator) == "a"
    for _ in range(2):
        with pytest.raises(ValueError, match=r"old.txt, line 2: byte 0xe9 .*encoding="):
            next(iterator)
    assert iterator.advance(1) == 1
    assert list(iterator) == ["b"]
    assert list(ckptds.read_lines(path).ignore_errors()) == ["a", "b"]
    assert list(ckptds.read_lines(path, encoding="cp1252")) == ["a", "café", "b"]


def test_the_limit_leaves_out_the_line_end(write):
    assert list(ckptds.read_lines(write("abc\r\nabc\nabc"), max_record_bytes=3)) == ["abc"] * 3
    with pytest.raises(ValueError, match="line 2: the line is larger"):
        list(ckptds.read_lines(write("abc\nabcd\n"), max_record_bytes=3))


def test_spellings_of_an_encoding_share_a_state_and_others_do_not(write):
    path = write("a\nb\n")
    state = state_at(ckptds.read_lines(path, encoding="UTF8"), 1)
    assert list(restored(ckptds.read_lines(path, encoding="utf-8-sig"), state)) == ["b"]
    with pytest.raises(ckptds.MismatchError, match="encoding="):
        restored(ckptds.read_lines(path, encoding="cp1252"), state)


@pytest.mark.parametrize(
    "options", [*({"encoding": name} for name in ["nope", "hex", "cp037", "idna", None]), {"max_record_bytes": 0}]
)
def test_bad_options_are_refused_at_once(options, write):
    with pytest.raises((TypeError, ValueError), match=f"read_lines: {next(iter(options))}"):
        ckptds.read_lines(write(""), **options)
