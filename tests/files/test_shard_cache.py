"""cache_dir, against real servers."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptds
from ckptds import Dataset
from tests.files.formats import COMPRESSED, PARQUET, SAVED, STREAMS, TOKENS, noise, plain, state_at, suffix_of
from tests.helpers import ROOT, restored

LINES = STREAMS[0]


@pytest.fixture
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache") / "shards"


@pytest.fixture
def lines(tmp_path):
    """Of six files of about 200 KB."""
    return [x for n in range(6) for x in LINES.write(tmp_path / f"{n}.txt", range(200 * n, 200 * n + 200), noise)]


def held(cache):
    return sum(path.stat().st_size for path in cache.iterdir())


def downloads(server):
    return [each for each in server.requests if each.size and "list-type" not in each.path and each.path != "/"]


@pytest.mark.parametrize("form", [COMPRESSED[3], PARQUET, TOKENS, SAVED], ids=suffix_of)
def test_a_second_epoch_and_a_restore_download_nothing(form, store, tmp_path, cache):
    _, elements = form.shards(tmp_path, (40, 3, 70))
    store.upload()

    def dataset():
        return form.read(f"{store.root}/*{form.suffix}", storage_options=store.options, cache_dir=cache)

    assert plain(dataset()) == plain(elements)
    store.requests.clear()
    assert plain(dataset()) == plain(elements)
    assert plain(restored(dataset(), state_at(dataset(), 50))) == plain(elements[50:])
    assert downloads(store) == []


def test_a_restore_in_the_first_epoch_downloads_no_sample_again(web, lines, cache):
    state = state_at(ckptds.read_lines(f"{web.url}/*.txt", cache_dir=cache), 1)
    assert web.wait_for(lambda: sum(path.stat().st_size > 99 for path in cache.glob("*-copy")) == 3)  # Two ahead.
    web.requests.clear()
    assert next(restored(ckptds.read_lines(f"{web.url}/*.txt", cache_dir=cache), state)) == lines[1]
    assert downloads(web) == []


def test_a_changed_object_is_downloaded_again(store, write, cache):
    for text in ["one", "two"]:
        os.utime(write(text, "a.txt"), ns=(0, ord(text[0])))
        store.upload()
        assert list(ckptds.read_lines(f"{store.root}/a.txt", storage_options=store.options, cache_dir=cache)) == [text]


def test_a_new_signature_finds_the_same_copy(web, write, cache):
    write("a")
    for signature in "12":
        web.requests.clear()
        assert list(ckptds.read_lines(f"{web.url}/data?X-Amz-Signature={signature}", cache_dir=cache)) == ["a"]
    assert downloads(web) == []


@pytest.mark.parametrize("limit", [100_000, 450_000])
def test_the_folder_stays_within_its_size_and_keeps_what_is_not_its_own(limit, web, lines, cache):
    cache.mkdir()
    (cache / "notes.txt").write_text("mine")
    found, most = [], 0
    for line in ckptds.read_lines(f"{web.url}/*.txt", cache_dir=cache, cache_size=limit).repeat(2):
        found.append(line)
        if len(found) % 50 == 0:
            with contextlib.suppress(FileNotFoundError):
                most = max(most, held(cache))
    assert found == lines * 2
    assert limit - 210_000 < most <= limit
    assert (cache / "notes.txt").read_text() == "mine"


def test_shuffled_rows_do_not_make_a_small_cache_thrash(web, tmp_path, cache):
    pattern, _ = TOKENS.shards(tmp_path, [100] * 6)
    dataset = TOKENS.read(f"{web.url}/*.bin", cache_dir=cache, cache_size=250_000)
    assert plain(dataset.shuffle(seed=1)) == plain(TOKENS.read(pattern).shuffle(seed=1))
    assert web.sent < 3 * 600 * 1024  # To identify them, to read them, and to spare.


def test_readers_that_share_the_folder_download_each_file_once(web, lines, cache, tmp_path):
    def dataset():
        return ckptds.read_lines(f"{web.url}/*.txt", cache_dir=cache)

    Dataset.list_files(f"{web.url}/*.txt", cache_dir=cache).iterator().advance(1)  # Which notes the samples.
    web.requests.clear()
    with ThreadPoolExecutor(4) as pool:  # Each has its own descriptors, so they meet at the locks as processes do.
        assert list(pool.map(lambda _: list(dataset()), range(4))) == [lines] * 4
    assert sum(each.size for each in downloads(web)) == sum(path.stat().st_size for path in tmp_path.glob("*.txt"))


def test_a_download_that_is_killed_is_taken_over(web, lines, cache):
    Dataset.list_files(f"{web.url}/0.txt", cache_dir=cache).iterator().advance(1)
    web.rule = lambda request: "stall midway" if request.command == "GET" else None
    script = f"import ckptds; list(ckptds.read_lines('{web.url}/0.txt', cache_dir='{cache}'))"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as process, ThreadPoolExecutor(1) as pool:
        try:
            assert web.wait_for(lambda: web.injected and list(cache.glob("*-part")), 120)
            web.rule = lambda request: "stall midway" if process.poll() is None and request.command == "GET" else None
            waiting = pool.submit(list, ckptds.read_lines(f"{web.url}/0.txt", cache_dir=cache))
        finally:
            process.kill()
        process.wait()
        assert waiting.result() == lines[:200]
    assert list(cache.glob("*-part")) == []


def test_a_full_disk_costs_only_the_cache(web, lines, cache, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert list(ckptds.read_lines(f"{web.url}/*.txt", cache_dir=cache)) == lines
    assert caplog.text.count("No space left") == 1
    assert web.wait_for(lambda: held(cache) == 0)


@pytest.mark.parametrize("harm", ["delete", "truncate"])
def test_copies_may_be_lost_at_any_time(harm, web, lines, cache):
    dataset = ckptds.read_lines(f"{web.url}/*.txt", cache_dir=cache)
    assert list(dataset) == lines
    iterator = iter(dataset)
    first = next(iterator)
    if harm == "delete":
        shutil.rmtree(cache, ignore_errors=True)
    for path in cache.glob("*-copy"):
        os.truncate(path, path.stat().st_size // 2)
    assert [first, *iterator] == lines
    assert list(restored(dataset, state_at(ckptds.read_lines(f"{web.url}/*.txt"), 900))) == lines[900:]


def test_a_failed_download_is_an_error_and_leaves_nothing(web, lines, cache):
    iterator = iter(ckptds.read_lines(f"{web.url}/*.txt", cache_dir=cache, retries=0))
    web.rule = lambda request: 503 if request.path == "/5.txt" and iterator.position else None
    found = []
    with pytest.raises(OSError, match=r"5\.txt: HTTP 503"):
        while True:
            found.append(next(iterator))
    web.rule = lambda request: None
    assert [*found, *iterator] == lines
    assert list(cache.glob("*-part")) == []
