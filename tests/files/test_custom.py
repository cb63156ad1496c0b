"""read_records. test_every_reader.py and test_skipping.py run it as they run our own formats."""

import contextlib
import gzip
import io
import struct

import pytest

import ckptds
from ckptds.storage.stored import Local
from tests.files.formats import noise, parse_sized, sized_bytes, state_at
from tests.helpers import restored


def parse_with_header(file, offset):
    file.seek(0)
    width = file.read(1)[0]
    file.seek(max(offset, 1))
    while record := file.read(width):
        yield record, file.tell()


def parse_text(file, offset):
    for line in io.TextIOWrapper(file, "ascii", newline=""):
        offset += len(line)
        yield line.strip(), offset


def parse_by_size(file, offset):
    size = file.seek(0, io.SEEK_END)
    file.seek(offset)
    return [(file.read(2), end) for end in range(offset + 2, size + 1, 2)]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("parse", "data", "records"),
    [
        (parse_with_header, b"\2aabbcc", [b"aa", b"bb", b"cc"]),
        (parse_text, b"a\nb\r\nc", ["a", "b", "c"]),
        (parse_by_size, b"aabbcc", [b"aa", b"bb", b"cc"]),
    ],
)
def test_parse_may_seek_read_ahead_or_return_a_list(parse, data, records, compress, write):
    dataset = ckptds.read_records([write(compress(data))] * 2, parse)
    for position in range(7):
        assert list(restored(dataset, state_at(dataset, position))) == (records * 2)[position:]


@pytest.mark.parametrize(
    ("pairs", "kind", "message"),
    [
        (["ab"], TypeError, r"must yield \(record, next_offset\)"),
        ([("a", None)], TypeError, r"must yield \(record, next_offset\)"),
        ([("a", 1), ("b", 1)], ValueError, "each record must end after the one before"),
        (None, TypeError, "not iterable"),
    ],
)
def test_a_mistake_in_parse_is_not_skipped(pairs, kind, message, write):
    with pytest.raises(kind, match=message):
        list(ckptds.read_records(write("abc"), lambda file, offset: pairs, on_error="skip"))


def test_records_that_share_a_block_resume_as_the_message_says(write):
    def blocks(file, offset):
        for line in file:
            yield line.split(), file.tell()

    dataset = ckptds.read_records(write("a b\nc d\n"), blocks).flat_map(ckptds.Dataset.from_sequence)
    assert list(restored(dataset, state_at(dataset, 1))) == [b"b", b"c", b"d"]


def test_parse_gets_the_name_and_the_bytes_of_any_file(write):
    path = write(b"PK\3\4")
    dataset = ckptds.read_records(path, lambda file, offset: [((file.name, file.read()), 4)][offset:])
    assert list(dataset) == [(str(path), b"PK\3\4")]


def test_an_error_of_parse_names_the_place_and_keeps_its_cause(write):
    with pytest.raises(ckptds.DataError, match=r"a\.bin, record 1 at offset 5: parse raised error") as caught:
        list(ckptds.read_records(write(sized_bytes("a") + b"\1", "a.bin"), parse_sized))
    assert isinstance(caught.value.__cause__, struct.error)


def swallowing(file, offset):
    with contextlib.suppress(Exception):
        yield from parse_sized(file, offset)


def renaming(file, offset):
    try:
        yield from parse_sized(file, offset)
    except OSError:
        raise ValueError("bad data") from None


@pytest.mark.parametrize("parse", [swallowing, renaming])
def test_parse_cannot_hide_a_failed_read(parse, write, monkeypatch):
    texts = [noise(number) for number in range(400)]
    iterator = iter(ckptds.read_records(write(sized_bytes(texts)), parse, on_error="skip"))
    found = [next(iterator)]
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(Local, "read_into", lambda *_: (_ for _ in ()).throw(TimeoutError()))
        found.extend(iterator)
    assert found + list(iterator) == texts
