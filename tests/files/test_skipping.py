"""on_error="skip", and the advice that each error of a reader gives."""

import gzip
import re
import tarfile
from functools import partial
from itertools import islice

import pytest

import ckptds
from ckptds import Dataset
from ckptds.storage.stored import Local
from tests.files.formats import (
    COMPRESSED,
    PARQUET,
    STREAMS,
    noise,
    parquet_bytes,
    state_at,
    suffix_of,
    tar_bytes,
    tfrecord_bytes,
)
from tests.golden.pipelines import DATA, FOLDER
from tests.helpers import restored, without_witness

LINES, JSONL, CSV, TFRECORD, TAR, JSON, SIZED = STREAMS
LONG = "x" * 3000
LINK = tarfile.TarInfo("link.txt")
LINK.type = tarfile.SYMTYPE


def spliced(form, bad, strip=lambda data: data):
    """Makes a file with `bad` after its second record."""
    return lambda elements: form.encode(elements[:2]) + bad + strip(form.encode(elements[2:]))


def in_csv(bad):
    return spliced(CSV, bad, lambda data: data.partition(b"\n")[2])


def cut(form, size=3, compress=bytes):
    """Makes a file that ends inside its third record."""
    return lambda elements: compress(form.encode(elements[:3]))[:-size]


def damaged_page(rows):
    data = parquet_bytes(rows, 2, compression="none", write_page_checksum=True, write_statistics=False)
    return data.replace(b"\x0c\0\0\0\0\0\0\0\x0d", b"\x0c\0\0\0\0\0\0\0\x0e")


# A format, a faulty file of four elements, how many of those can be read, and what the message says.
FAULTS = {
    "undecodable line": (LINES, spliced(LINES, b"\xff\n"), 4, "not valid utf-8"),
    "long line": (LINES, spliced(LINES, f"{LONG}\n".encode()), 4, "max_record_bytes"),
    "cut character": (LINES, cut(LINES, 2), 2, "truncated"),
    "zip": (LINES, lambda _: b"PK\3\4", 0, "zip file"),
    "cut gzip": (LINES, cut(LINES, 9, partial(gzip.compress, compresslevel=0)), 2, "truncated"),
    "bad gzip": (LINES, lambda lines: gzip.compress(LINES.encode(lines[:2])) + b"junk", 2, "damaged"),
    "bad JSON": (JSONL, spliced(JSONL, b"{oops\n"), 4, "not valid JSON"),
    "deep JSON": (JSONL, spliced(JSONL, b"[" * 200_000 + b"\n"), 4, "max_record_bytes"),
    "cut JSON": (JSONL, cut(JSONL), 2, "truncated"),
    "short row": (CSV, in_csv(b"1\n"), 4, "1 fields"),
    "long row": (CSV, in_csv(f'1,"a\n{LONG}\n"\n'.encode()), 4, "max_record_bytes"),
    "text after a quote": (CSV, in_csv(b'1,"a"b\n'), 4, "closing quote"),
    "stray return": (CSV, in_csv(b"1,a\rb\n"), 4, "carriage return"),
    "open quote": (CSV, cut(CSV), 2, "never closed"),
    "binary header": (CSV, lambda _: b"\xff\0;\n\0;;\n", 0, "line 1"),
    "bad payload": (TFRECORD, spliced(TFRECORD, tfrecord_bytes([b"abc"]).replace(b"abc", b"abd")), 4, "checksum"),
    "long payload": (TFRECORD, spliced(TFRECORD, tfrecord_bytes([LONG.encode()])), 4, "max_record_bytes"),
    "bad length": (TFRECORD, spliced(TFRECORD, bytes(20)), 2, "checksum of its length"),
    "cut payload": (TFRECORD, cut(TFRECORD), 2, "truncated"),
    "link": (TAR, spliced(TAR, tar_bytes([(LINK, b""), ("link.cls", b"")])), 4, "is a link"),
    "twice": (TAR, spliced(TAR, tar_bytes([("b.txt", b"")] * 2)), 4, "two files"),
    "long sample": (TAR, spliced(TAR, tar_bytes([("b.txt", LONG.encode())])), 4, "max_record_bytes"),
    "bad header": (TAR, spliced(TAR, b"?" * 512), 1, "no valid header"),
    "cut sample": (TAR, lambda samples: TAR.encode(samples)[:5000], 2, "truncated"),
    "cut array": (JSON, cut(JSON, 6), 2, "truncated"),
    "marked": (SIZED, spliced(SIZED, SIZED.encode(["BAD"])), 4, "marked as bad"),
    "parse raises": (SIZED, cut(SIZED, 1), 2, "parse raised"),
    "cut record": (SIZED, cut(SIZED, 2), 2, "truncated"),
    "bad page": (PARQUET, damaged_page, 2, "damaged"),
    "no footer": (PARQUET, cut(PARQUET), 0, "truncated"),
}


@pytest.fixture(params=FAULTS)
def fault(request, tmp_path):
    """A reader, the glob of a faulty file between two sound ones, the elements that can be read, and the message."""
    form, encode, readable, message = FAULTS[request.param]
    files = [form.write(tmp_path / f"{n}{form.suffix}", range(10 * n, 10 * n + (9, 4, 6)[n])) for n in range(3)]
    (tmp_path / f"1{form.suffix}").write_bytes(encode(files[1]))
    good = files[0] + files[1][:readable] + files[2]
    return partial(form.read, max_record_bytes=1000), str(tmp_path / "*"), good, rf"1\{form.suffix}.*{message}"


def test_reading_and_advancing_agree_on_every_position(fault):
    read, pattern, good, _ = fault
    dataset = read(pattern, on_error="skip")
    reading = iter(dataset)
    for position in range(len(good) + 1):
        assert without_witness(state := reading.save_state()) == without_witness(state_at(dataset, position))
        assert list(restored(dataset, state)) == good[position:]
        next(reading, None)
    assert list(dataset.shard(3, 1)) == good[1::3]
    assert dataset.cardinality() == ckptds.UNKNOWN


SHAPES = [
    lambda read, pattern: read(pattern).shuffle(2, seed=1).batch(2, drop_remainder=True).map(repr),
    lambda read, pattern: Dataset.list_files(pattern).interleave(read, 2).shuffle(2, seed=1).prefetch(2),
]


@pytest.mark.filterwarnings("ignore:.*map_func:ckptds.CheckpointWarning")
@pytest.mark.parametrize("shape", SHAPES, ids=["one reader", "interleave"])
def test_every_checkpoint_before_the_error_goes_on_as_its_message_says(fault, shape):
    read, pattern, _, message = fault
    states = []
    with pytest.raises(ckptds.DataError, match=rf'{message}.*pass on_error="skip"'), iter(shape(read, pattern)) as run:
        states.append(run.save_state())
        for _ in run:
            states.append(run.save_state())
    skipping = shape(partial(read, on_error="skip"), pattern)
    expected = list(skipping)
    for position, state in enumerate(states):
        with restored(skipping, state) as resumed:
            following = list(islice(resumed, 3))
            with restored(skipping, resumed.save_state()) as again:
                assert following + list(again) == expected[position:]


def test_a_fault_is_logged_once_however_often_it_is_met(fault, caplog):
    read, pattern, good, message = fault
    assert list(read(pattern, on_error="skip").repeat(2)) == good * 2
    [line] = caplog.messages
    assert re.search(rf"skipped .*\(1 so far\).*{message}", line)


def test_many_bad_records_are_counted_without_flooding_the_log(write, caplog):
    assert list(ckptds.read_jsonl(write("x\n" * 2000 + "1\n"), on_error="skip")) == [1]
    assert len(caplog.messages) == 102
    assert "(2000 so far)" in caplog.messages[-1]


@pytest.mark.parametrize("form", [*STREAMS, *COMPRESSED[:2], COMPRESSED[-2], PARQUET], ids=suffix_of)
def test_an_io_error_is_never_skipped_and_loses_nothing(form, tmp_path, monkeypatch):
    elements = form.write(path := tmp_path / f"a{form.suffix}", range(600), noise)
    iterator = iter(form.read(path, on_error="skip"))
    found = [next(iterator)]

    def fail(*arguments):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(Local, "read_into", fail)
        patch.setattr(Local, "fetch", fail)
        found.extend(iterator)
    assert found + list(iterator) == elements


@pytest.mark.filterwarnings("ignore:.*map_func:ckptds.CheckpointWarning")
def test_a_state_of_the_first_release_takes_it():
    files = Dataset.list_files(DATA / "*.txt")
    dataset = files.interleave(partial(ckptds.read_lines, on_error="skip"), 2, 2).shuffle(2)
    resumed = restored(dataset, (FOLDER / "states" / "interleave.state").read_bytes())
    assert list(map(ascii, resumed)) == (FOLDER / "states" / "interleave.txt").read_text().splitlines()[5:]


@pytest.mark.parametrize("form", [*STREAMS, COMPRESSED[2], PARQUET], ids=suffix_of)
def test_a_parser_lists_its_offsets_and_reads_the_record_at_each(form, tmp_path):
    elements = form.write(path := tmp_path / f"a{form.suffix}", range(7))
    reader = form.read(path)._stage
    with reader.paths.open(0) as stored:
        parser = reader.parser(stored)
        offsets = list(parser.offsets())
        assert [parser.record_at(offset) for offset in offsets[::-1]] == elements[::-1]


def numbers(write, bad):
    return partial(ckptds.read_jsonl, write("".join("oops\n" if n in bad else f"{n}\n" for n in range(60))))


@pytest.mark.parametrize("divide", [lambda ds: ds.map(abs).shard(2, 0), lambda ds: ds.split([0.5, 0.5])[0]])
def test_turning_it_on_warns_once_where_shares_are_taken_of_unread_records(divide, write):
    read = numbers(write, [59])
    with pytest.warns(ckptds.CheckpointWarning, match="on_error='skip'.*passes over records unread"):
        resumed = restored(divide(read(on_error="skip")), state_at(divide(read()), 5))
    assert list(restored(divide(read(on_error="skip")), resumed.save_state())) == list(resumed)


def test_turning_it_on_is_silent_where_every_record_was_read_before_a_shard(write):
    read = numbers(write, [40])
    state = state_at(read().filter(bool).shard(2, 0), 5)
    assert list(restored(read(on_error="skip").filter(bool).shard(2, 0), state)) == [
        *range(11, 40, 2),
        *range(42, 60, 2),
    ]


def test_a_replay_that_meets_a_record_once_passed_unread_goes_on_with_adapt(write):
    read = numbers(write, [0, 50])
    state, iterator = state_at(read().skip(1).shuffle(4), 1), iter(read(on_error="skip").skip(1).shuffle(4))
    with pytest.raises(ckptds.MismatchError, match=r"on_error='skip'.*adapt=True"):
        iterator.restore_state(state)
    with pytest.warns(ckptds.CheckpointWarning, match="a buffer's worth"):
        iterator.restore_state(state, adapt=True)
    assert set(range(6, 60)) - set(iterator) == {50}


@pytest.mark.filterwarnings("ignore:.*map_func:ckptds.CheckpointWarning")
def test_a_packed_mixture_goes_on_past_a_malformed_line_from_every_checkpoint(write, tmp_path):
    for corpus in ("web", "code"):
        for shard in range(2):
            lines = [f'{{"text": "{f"{corpus} {shard} " * n}"}}\n' for n in range(1, 20)]
            lines[17] = "{oops\n" if (corpus, shard) == ("code", 1) else lines[17]
            write(gzip.compress("".join(lines).encode()), f"{corpus}-{shard}.jsonl.gz")

    def text(**options):
        def tokens(corpus):
            shards = Dataset.list_files(tmp_path / f"{corpus}-*", shuffle=True)
            documents = shards.interleave(partial(ckptds.read_jsonl, **options), cycle_length=2)
            return documents.map(lambda document: list(document["text"].encode())).repeat()

        mixed = Dataset.sample_from_datasets({name: tokens(name) for name in ("web", "code")}, {"web": 4, "code": 1})
        return mixed.shuffle(50, seed=2).pack(64).batch(8).map(lambda batch: batch.tolist()).prefetch(2)

    with iter(text()) as run, pytest.raises(ckptds.DataError, match=r'line 18.*pass on_error="skip"'):
        states = [run.save_state()]
        states.extend(run.save_state() for _ in run)
    expected = list(text(on_error="skip").take(len(states) + 3))
    assert len(states) > 10
    for position, state in enumerate(states):
        with restored(text(on_error="skip"), state) as resumed:
            assert list(islice(resumed, 4)) == expected[position : position + 4]
