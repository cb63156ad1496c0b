"""When an index is built, what it pins, and when it is refused."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptds
from ckptds import DataError, build_index, read_jsonl, read_lines
from ckptds.files.indexes import building
from tests.files.formats import STREAMS, noise, state_at
from tests.helpers import restored
from tests.terminals import shown

LINES, JSONL, CUSTOM = STREAMS[0], STREAMS[1], STREAMS[6]


@pytest.fixture
def scans(monkeypatch):
    """The name of each file that is scanned."""
    names, scan = [], building.scan

    def noting(reader, *arguments):
        names.append(os.path.basename(reader.paths[0]))
        return scan(reader, *arguments)

    monkeypatch.setattr(building, "scan", noting)
    return names


@pytest.fixture
def index(tmp_path):
    return tmp_path / "indexes" / "data.index"


def test_it_pins_the_files_so_that_a_start_lists_nothing_wherever_the_data_has_moved(tmp_path, index, monkeypatch):
    pattern, elements = JSONL.shards(tmp_path / "a")
    state = state_at(read_jsonl(pattern, index=index), 5)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    JSONL.write(tmp_path / "b" / "0000a.jsonl", [99])
    monkeypatch.setattr("ckptds.storage.paths.Finder", None)
    monkeypatch.chdir(tmp_path)
    assert list(restored(read_jsonl("b/*.jsonl", index=index), state)) == elements[5:]
    assert list(read_jsonl(pattern, index=index, exclude="0002.jsonl")) == elements[:4] + elements[11:]


def test_other_patterns_are_looked_up_and_must_lie_within_the_index(tmp_path, index):
    pattern, elements = JSONL.shards(tmp_path / "a")
    read_jsonl(pattern, index=index, exclude="0003.jsonl")
    assert list(read_jsonl([tmp_path / "a/0002.jsonl", tmp_path / "a/0000.jsonl"], index=index)) == [
        *elements[4:11],
        *elements[:4],
    ]
    with pytest.raises(DataError, match=r"0003\.jsonl is not in it"):
        read_jsonl(pattern, index=index)
    other, _ = JSONL.shards(tmp_path / "b", (5, 0, 7))
    with pytest.raises(DataError, match=r"b/0000\.jsonl has changed"):
        read_jsonl(other, index=index, exclude="0003.jsonl")


def test_it_may_lie_among_the_files_of_its_glob(write, tmp_path):
    write("1\n2\n", "a")
    for _ in range(2):
        assert list(read_lines(tmp_path / "*", index=tmp_path / "index")) == ["1", "2"]
        assert build_index(read_lines(tmp_path / "*"), tmp_path / "index")[:3] == (1, 0, 2)
    assert sorted(os.listdir(tmp_path)) == ["a", "index"]


@pytest.mark.parametrize("text", ["1\n22\n4\n", "11\n2\n", None])
def test_a_stale_index_names_the_file_and_the_advice_works(text, write, tmp_path, index):
    write("0\n", "data/a.txt")
    path, pattern = write("1\n22\n", "data/b.txt"), tmp_path / "data/*"
    ds = read_lines(pattern, index=index)
    os.utime(write(text, "data/b.txt"), (0, 0)) if text else path.unlink()
    for use in (lambda: read_lines(pattern, index=index), lambda: list(ds), lambda: ds[2]):
        with pytest.raises(DataError, match=r"out of date: .*b\.txt (has changed|is missing).*build_index"):
            use()
    assert list(read_lines(pattern, index=index, exclude="b.txt")) == ["0"]
    build_index(read_lines(pattern), index)
    assert list(read_lines(pattern, index=index)) == ["0", *(text or "").split()]


@pytest.mark.parametrize("read", [read_lines, read_jsonl])
@pytest.mark.parametrize("edit", [b"111\n11111\n", b"1\n11\n1111\n", b"111111111\n"])
def test_an_edit_that_sampling_misses_is_noticed_at_its_record(read, edit, write, index):
    data = bytearray(b"1111\n" * 220_000)
    read(write(data), index=index)
    data[40_000:40_010] = edit
    ds = read(write(data), index=index)
    for use in (lambda: ds[8000], lambda: list(ds.skip(7990).take(20)), lambda: list(ds.shard(2, 0).take(4001))):
        with pytest.raises(DataError, match="does not have record 8000 where the index says"):
            use()


def test_only_new_and_changed_files_are_read_again(tmp_path, index, scans):
    pattern, elements = JSONL.shards(tmp_path / "a")
    assert build_index(read_jsonl(pattern), index) == (4, 4, 12, 0, [])
    before = index.stat().st_ino
    assert build_index(read_jsonl(pattern), index) == (4, 0, 12, 0, []) and index.stat().st_ino == before
    new, changed = JSONL.write(tmp_path / "a/0000a.jsonl", [20]), JSONL.write(tmp_path / "a/0003.jsonl", [21, 22])
    scans.clear()
    assert build_index(read_jsonl(pattern), index) == (5, 2, 14, 0, []) and scans == ["0000a.jsonl", "0003.jsonl"]
    assert list(read_jsonl(pattern, index=index)) == elements[:4] + new + elements[4:11] + changed


def test_a_running_job_keeps_its_files_when_the_index_is_built_again(tmp_path, index):
    pattern, elements = JSONL.shards(tmp_path / "a")
    ds = read_jsonl(pattern, index=index)
    running = iter(ds)
    assert next(running) == elements[0]
    JSONL.write(tmp_path / "a/0000a.jsonl", range(50, 60))
    build_index(read_jsonl(pattern), index)
    assert list(running) == elements[1:] and list(ds) == elements


def test_a_restore_takes_up_the_new_files_of_a_rebuilt_index_at_the_next_pass(write, tmp_path, index):
    write("0\n1\n2\n", "data/a"), write("3\n4\n", "data/c")

    def two_passes():
        return read_jsonl(tmp_path / "data/*", index=index).shuffle().repeat(2)

    before, state = list(two_passes()), state_at(two_passes(), 2)
    write("5\n6\n", "data/b")
    build_index(read_jsonl(tmp_path / "data/*"), index)
    iterator = iter(two_passes())
    with pytest.raises(ckptds.MismatchError, match="adapt=True"):
        iterator.restore_state(state)
    iterator.restore_state(state, adapt=True)
    after = list(iterator)
    assert after[:3] == before[2:5] and sorted(after[3:]) == list(range(7))


def test_an_index_of_other_arguments_or_another_kind_of_file_is_refused(write, index):
    path = write("a\n1\n2\n")
    read_lines(path, index=index)
    for read in (ckptds.read_csv, lambda path, index: read_lines(path, index=index, encoding="cp1252")):
        with pytest.raises(DataError, match=r"was built for read_lines with \{'encoding': 'utf-8'\}"):
            read(path, index=index)
    assert build_index(ckptds.read_csv(path), index).records == 2
    precious = write("precious", "notes")
    for build in (lambda: read_lines(path, index=precious), lambda: build_index(read_lines(path), precious)):
        with pytest.raises(DataError, match="is not an index of ckptds"):
            build()
    assert precious.read_text() == "precious"


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: data[:60] + b"\7" + data[61:]])
def test_a_damaged_index_is_mended_by_building_it_again(damage, write, index):
    read_lines(path := write("1\n2\n3\n"), index=index)
    index.write_bytes(damage(index.read_bytes()))
    with pytest.raises(DataError, match="ckptds index"):
        list(read_lines(path, index=index))
    assert build_index(read_lines(path), index).scanned == 1
    assert list(read_lines(path, index=index)) == ["1", "2", "3"]


def test_an_edited_parse_function_is_noticed(write, index):
    def pieces(size):
        return lambda file, offset: ((piece, file.tell()) for piece in iter(lambda: file.read(size), b""))

    path = write("abcdef")
    assert len(ckptds.read_records(path, pieces(2), index=index)) == 3
    with pytest.raises(DataError, match="does not have record 0 where the index says"):
        list(ckptds.read_records(path, pieces(3), index=index))
    build_index(ckptds.read_records(path, pieces(3)), index)
    assert list(ckptds.read_records(path, pieces(3), index=index)) == [b"abc", b"def"]


def test_a_folder_that_cannot_be_written_says_that_the_index_may_lie_elsewhere(write):
    with pytest.raises(OSError, match="may lie apart from the data"):
        read_lines(path := write("1\n"), index=path / "index")


def test_it_is_built_once_however_many_ask(tmp_path, index, scans):
    pattern, elements = LINES.shards(tmp_path / "a")
    together = threading.Barrier(6)

    def rank(_):
        together.wait()
        return list(read_lines(pattern, index=index))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(rank, range(6))) == [elements] * 6
    assert len(scans) == 4 and os.listdir(index.parent) == [index.name]


def test_a_file_system_without_locks_still_builds(write, index, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert list(read_lines(write("1\n"), index=index)) == ["1"]


def test_a_killed_builder_leaves_no_index_and_one_that_waits_takes_over(write, index, tmp_path):
    path = write("ab")
    code = f"""import ckptds, time
def parse(file, offset):
    print(flush=True)
    time.sleep(100)
ckptds.read_records({str(path)!r}, parse, index={str(index)!r})"""
    with (
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as builder,
        ThreadPoolExecutor() as pool,
    ):
        builder.stdout.readline()
        waiting = pool.submit(ckptds.read_records, path, lambda file, offset: [(file.read(), 2)][offset:], index=index)
        time.sleep(0.1)
        waited = not index.exists() and not waiting.done()
        builder.send_signal(signal.SIGKILL)
        builder.wait()
        assert list(waiting.result()) == [b"ab"] and waited


def test_an_executor_gives_the_same_file(tmp_path):
    pattern, _ = CUSTOM.shards(tmp_path / "a")
    with ThreadPoolExecutor(3) as pool:
        assert build_index(CUSTOM.read(pattern), tmp_path / "1", executor=pool, check=True).records == 12
    build_index(CUSTOM.read(pattern), tmp_path / "2", check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_a_terminal_shows_progress(tmp_path, index):
    JSONL.write(tmp_path / "a.jsonl", range(50), noise)
    text = shown(f"import ckptds; ckptds.read_jsonl({str(tmp_path / 'a.jsonl')!r}, index={str(index)!r})")
    assert "ckptds: indexing" in text and "0/1" in text


def test_build_index_takes_a_plain_reader(write, index):
    path = write("1\n")
    with pytest.raises(ValueError, match="with nothing after it, but ends in take"):
        build_index(read_lines(path).take(1), index)
    with pytest.raises(ValueError, match="without index="):
        build_index(read_lines(path, index=index), index)
