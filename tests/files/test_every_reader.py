"""What all readers promise."""

import os
import pickle
import shutil
import tracemalloc
from itertools import islice

import pytest

import ckptds
from ckptds import Dataset
from tests.descriptors import open_below
from tests.files.formats import (
    ALL,
    COMPRESSED,
    PARQUET,
    STREAMS,
    UNCOMPRESSED,
    noise,
    parse_sized,
    plain,
    state_at,
    suffix_of,
)
from tests.helpers import restored, without_witness


def each_of(formats):
    return pytest.mark.parametrize("form", formats, ids=suffix_of)


@each_of(ALL)
def test_every_position_resumes_and_has_one_state_however_it_was_reached(form, tmp_path):
    pattern, elements = form.shards(tmp_path)
    dataset = form.read(pattern)
    assert plain(dataset) == plain(elements)
    reading = iter(dataset)
    for position in range(len(elements) + 1):
        state = reading.save_state()
        assert without_witness(state) == without_witness(state_at(dataset, position))
        resumed = restored(form.read(pattern), state)
        assert resumed.save_state() == state
        assert plain(resumed) == plain(elements[position:])
        next(reading, None)
    assert list(restored(dataset, reading.save_state())) == []


@each_of(ALL)
def test_passes_the_core_checks(form, tmp_path):
    from ckptds.testing import run_core_tests

    pattern, elements = form.shards(tmp_path / "a", (3, 0, 4))
    other, _ = form.shards(tmp_path / "b", (3, 0, 5))
    run_core_tests(lambda: form.read(pattern), lambda: form.read(other), len(elements))


@each_of(UNCOMPRESSED)
@pytest.mark.parametrize("step", [1, 2, 5])
def test_reading_and_advancing_can_alternate(form, step, tmp_path):
    pattern, elements = form.shards(tmp_path, (4, 0, 17, 1, 0))
    iterator = iter(form.read(pattern))
    found = []
    for element in iterator:
        found.append(element)
        iterator.advance(step)
    assert plain(found) == plain(elements[:: step + 1])
    assert iterator.position == len(elements)


@each_of(UNCOMPRESSED)
def test_can_be_wrapped_and_pickled(form, tmp_path):
    pattern, elements = form.shards(tmp_path)
    dataset = form.read(pattern)
    blob = ckptds.wrap_dataset(dataset)
    form.write(tmp_path / f"later{form.suffix}", [99])
    for copy in (ckptds.unwrap_dataset(blob, functions=[parse_sized]), pickle.loads(pickle.dumps(dataset))):
        assert plain(restored(copy, state_at(dataset, 5))) == plain(elements[5:])


@each_of(UNCOMPRESSED)
def test_moved_data_resumes_and_edited_or_renamed_data_is_refused(form, tmp_path):
    pattern, elements = form.shards(tmp_path / "old")
    state = state_at(form.read(pattern), 2)
    shutil.move(tmp_path / "old", tmp_path / "new")
    dataset = form.read(tmp_path / "new" / "*")
    assert plain(restored(dataset, state)) == plain(elements[2:])

    last = tmp_path / "new" / f"0003{form.suffix}"
    form.write(last, [11], "è")
    with pytest.raises(ckptds.MismatchError, match=rf"reads {last}, whose content has changed"):
        restored(dataset, state)
    form.write(last, [11])
    last.rename(last.with_stem("0004"))
    with pytest.raises(ckptds.MismatchError, match="names="):
        restored(form.read(tmp_path / "new" / "*"), state)


@each_of(UNCOMPRESSED)
def test_a_state_does_not_grow_with_the_number_of_files(form, tmp_path):
    form.write(path := tmp_path / f"a{form.suffix}", range(2))
    few, many = (len(state_at(form.read([path] * count), 3)) for count in (100, 400))
    assert many <= few + 8


@each_of([*STREAMS, PARQUET])
def test_a_restore_reads_as_little_at_the_end_as_at_the_start(form, tmp_path, reads):
    if form is PARQUET:
        form = form._replace(encode=lambda rows: PARQUET.encode(rows, 50))
    elements = form.write(path := tmp_path / f"a{form.suffix}", range(3000), noise)
    dataset = form.read(path)
    costs = []
    for position in (30, 2970):
        state, iterator = state_at(dataset, position), iter(dataset)
        reads.clear()
        iterator.restore_state(state)
        assert next(iterator) == elements[position]
        costs.append(sum(reads))
    assert costs[1] <= 1.2 * costs[0] < path.stat().st_size / 5


@pytest.mark.thorough
@each_of([*STREAMS, *COMPRESSED[:2], PARQUET])
def test_more_data_takes_no_more_memory(form, tmp_path):
    if form is PARQUET:
        form = form._replace(encode=lambda rows: PARQUET.encode(rows, 100))
    peaks = []
    for count in (1000, 1000, 10_000):  # The first run imports libraries. All are long enough to fill the buffers.
        form.write(path := tmp_path / f"{count}{form.suffix}", range(count), noise)
        tracemalloc.start()
        assert sum(1 for _ in form.read(path)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 200_000


@each_of([*COMPRESSED, *STREAMS[3:], *UNCOMPRESSED[-3:]])
def test_a_truncated_file_is_an_error_that_names_it(form, tmp_path):
    form.write(path := tmp_path / f"cut{form.suffix}", range(5), noise)
    whole = path.read_bytes()
    used = len(whole.rstrip(b"\0")) if form.suffix == ".tar" else len(whole)
    for size in (3, used // 3 | 1, used * 4 // 5 | 1, used - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=rf"cut{form.suffix}"):
            list(form.read(path))
        with pytest.raises(ValueError, match=rf"cut{form.suffix}"):
            list(form.read(path).ignore_errors())
        with pytest.raises(ValueError, match=rf"cut{form.suffix}"):
            iter(form.read(path)).advance(99)


@each_of(STREAMS)
def test_a_file_that_shrinks_while_it_is_read_is_an_error(form, tmp_path):
    form.write(path := tmp_path / f"a{form.suffix}", range(300), noise)
    iterator = iter(form.read(path))
    next(iterator)
    os.truncate(path, 100_000)
    with pytest.raises(OSError, match="cut short while it was being read"):
        list(iterator)


@each_of([*STREAMS, *COMPRESSED[:2]])
def test_a_record_over_the_limit_is_refused_unread_until_the_limit_is_raised(form, tmp_path):
    elements = form.write(path := tmp_path / f"a{form.suffix}", range(3), lambda n: "x" * (1, 5_000_000, 1)[n])
    dataset = form.read(path, max_record_bytes=1000)
    iterator = iter(dataset.ignore_errors())
    tracemalloc.start()
    with pytest.raises(ValueError, match=rf"a{form.suffix}, (line|record|offset|item) \d.*max_record_bytes=1000"):
        list(iterator)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (12_000_000 if form.suffix.endswith(".zst") else 2_000_000)  # zstd cannot cap a step's output.
    assert list(restored(form.read(path, max_record_bytes=10**8), state_at(dataset, 1))) == elements[1:]


@each_of(ALL)
def test_files_are_closed(form, tmp_path):
    pattern, _ = form.shards(tmp_path)
    with iter(form.read(pattern)) as iterator:
        assert len(list(islice(iterator, 6))) == 6
    finished = iter(form.read(pattern))
    assert len(list(finished)) == 12
    assert open_below(tmp_path) == []


@each_of(UNCOMPRESSED)
def test_resumes_inside_an_interleave_under_a_shuffle(form, tmp_path):
    pattern, elements = form.shards(tmp_path, (9, 0, 14, 5))
    dataset = Dataset.list_files(pattern).interleave(form.read, 2).shuffle(5, seed=1)
    straight = plain(dataset)
    assert sorted(map(repr, straight)) == sorted(map(repr, plain(elements)))
    for position in range(0, len(elements), 3):
        assert plain(restored(dataset, state_at(dataset, position))) == straight[position:]


@each_of([*STREAMS, PARQUET])
def test_progress_is_readable_without_the_dataset(form, tmp_path):
    pattern, _ = form.shards(tmp_path)
    assert f"0002{form.suffix}" in str(ckptds.describe_state(state_at(form.read(pattern), 6)))
