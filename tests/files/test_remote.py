"""Reading from a web server and from S3, both real and on loopback, through a proxy that adds faults."""

import os
import pickle
import traceback
import zipfile
from functools import partial

import fsspec
import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from tests.files.formats import (
    COMPRESSED,
    PARQUET,
    SAVED,
    STREAMS,
    TOKENS,
    UNCOMPRESSED,
    noise,
    plain,
    state_at,
    suffix_of,
)
from tests.helpers import restored
from tests.servers import FAULTS, SECRET

LINES, ZSTD = STREAMS[0], COMPRESSED[3]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("ckptds.storage.clients.STALL_SECONDS", 0.15)


def read(store, name, reader=ckptds.read_lines, **options):
    return reader(f"{store.root}/{name}", storage_options=store.options, **options)


@pytest.mark.parametrize("form", [*UNCOMPRESSED, *COMPRESSED[:2]], ids=suffix_of)
def test_a_state_moves_between_local_and_remote_copies(form, store, tmp_path):
    pattern, elements = form.shards(tmp_path)
    store.upload()
    local, remote = form.read(pattern), read(store, f"*{form.suffix}", form.read)
    assert state_at(remote, 6) == state_at(local, 6)
    assert plain(restored(remote, state_at(local, 6))) == plain(elements[6:])


# Faults


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_fault_is_retried_when_listing_examining_and_reading(fault, store, tmp_path, impatient, caplog):
    lines = LINES.write(tmp_path / "d/a.txt", range(200), noise)
    store.upload()
    seen = set()

    def first_try_of_each(request):
        key = request.command, request.path, request.headers.get("Range")
        if key in seen or (request.command == "HEAD" and fault in ("cut", "stall midway")):
            return None
        seen.add(key)
        return fault

    store.rule = first_try_of_each
    assert list(read(store, "d/*.txt")) == lines
    assert store.injected >= 4
    if fault != "reset":  # After which aiohttp may reconnect by itself.
        assert f"cannot list {store.root}/d/" in caplog.text
        assert f"cannot read {store.root}/d/a.txt" in caplog.text
        assert "Retry 1 of 10" in caplog.text


@pytest.mark.parametrize("form", [*UNCOMPRESSED, *COMPRESSED[:2]], ids=suffix_of)
def test_when_retries_run_out_the_next_call_goes_on_exactly(form, web, tmp_path):
    if form is PARQUET:
        form = form._replace(encode=lambda rows: PARQUET.encode(rows, 50))
    elements = form.write(tmp_path / f"a{form.suffix}", range(1100), partial(noise, size=1500))
    elements += form.write(tmp_path / f"b{form.suffix}", range(40))
    iterator = iter(form.read(f"{web.url}/*{form.suffix}", retries=1).ignore_errors())
    web.rule = lambda request: 503 if iterator.position and request.path.startswith("/b") else None
    found = []
    with pytest.raises(OSError, match=rf"cannot read {web.url}/b{form.suffix}: HTTP 503.*Try again later"):
        while True:
            found.append(next(iterator))
    assert iterator.position == len(found) == 1100
    web.rule = lambda request: None
    assert plain([*found, *iterator]) == plain(elements)


def test_an_outage_while_a_dataset_is_built_is_not_a_missing_file(store):
    store.rule = lambda request: 503
    for name in ["a.txt", "*.txt", "{0..3}.txt"]:
        store.requests.clear()
        with pytest.raises(OSError, match=r"HTTP 503.*after 2 retries") as caught:
            read(store, name, retries=2)
        assert not isinstance(caught.value, FileNotFoundError)
        assert len(store.requests) == 3


def test_a_refusal_is_not_retried(store, write, caplog):
    write("a\n", "a.txt")
    store.upload()
    store.rule = lambda request: 403
    with pytest.raises(PermissionError, match=rf"{store.root}/a.txt: HTTP 403.*storage_options"):
        read(store, "a.txt")
    assert "Retry" not in caplog.text


@pytest.mark.parametrize("pattern", ["*/*.txt", "**/*.txt"])
@pytest.mark.parametrize("status", [403, 500])
def test_a_folder_that_cannot_be_listed_is_an_error_until_it_is_excluded(pattern, status, store, write):
    for name in ["one/a.txt", "two/b.txt"]:
        write(name, name)
    store.upload()
    store.rule = lambda request: status if "two" in request.path else None
    with pytest.raises(OSError, match=rf"cannot list {store.root}/two/: HTTP {status}"):
        read(store, pattern, retries=1)
    assert list(read(store, pattern, retries=1, exclude="two/**")) == ["one/a.txt"]


@pytest.mark.parametrize("form", [LINES, TOKENS], ids=suffix_of)
def test_an_object_that_is_overwritten_under_a_reader_is_an_error(form, store, tmp_path):
    path = tmp_path / f"a{form.suffix}"
    old = form.write(path, range(4000), noise)
    store.upload()
    dataset = read(store, path.name, form.read)
    iterator = iter(dataset)
    found = [next(iterator)]
    data = path.read_bytes()
    path.write_bytes(data[:8192] + data[8192:].replace(b"7", b"8"))  # The size and the head stay.
    store.upload()
    for _ in range(2):
        with pytest.raises(OSError, match=rf"{path.name}: it has changed"):
            while True:
                found.append(next(iterator))
    assert plain(found) == plain(old[: len(found)])
    assert plain(dataset) == plain(form.read(path)) != plain(old)


def test_a_run_goes_on_once_the_old_object_is_back(s3):
    old = "".join(f"{number:07}\n" for number in range(50_000))
    s3.put("a.txt", old)
    shards = Dataset.list_files(f"{s3.bucket}/*", storage_options=s3.options)
    iterator = iter(shards.flat_map(partial(ckptds.read_lines, storage_options=s3.options, retries=0)))
    found = [next(iterator)]
    s3.put("a.txt", old[:-2] + "x\n")
    for _ in range(2):
        with pytest.raises(OSError, match="Bring back the old object"):
            while True:
                found.append(next(iterator))
    s3.put("a.txt", old)
    assert [*found, *iterator] == old.split()


# Requests


def test_a_compressed_file_takes_a_few_large_requests(store, tmp_path):
    rows = ZSTD.write(path := tmp_path / "a.jsonl.zst", range(4000), noise)
    store.upload()
    assert list(read(store, path.name, ckptds.read_jsonl)) == rows
    assert len(store.requests) - 16 <= 7  # Apart from the samples that identify it.
    assert store.sent < 1.2 * path.stat().st_size


def test_the_next_shard_is_asked_for_before_it_is_needed(web, tmp_path):
    for name in "abc":
        LINES.write(tmp_path / name, range(3))
    iterator = iter(ckptds.read_lines(f"{web.url}/[abc]"))
    next(iterator)
    asked = web.wait_for(lambda: [request.path for request in web.requests].count("/b") == 2)
    assert asked  # Once to identify it, and once ahead.
    assert len(list(iterator)) == 8
    assert [request.path for request in web.requests].count("/b") == 2


def test_a_restore_fetches_a_small_part_of_a_large_file(web, tmp_path):
    lines = LINES.write(tmp_path / "a.txt", range(5000), noise)
    state = state_at(ckptds.read_lines(tmp_path / "a.txt"), 2500)
    assert next(restored(ckptds.read_lines(f"{web.url}/a.txt"), state)) == lines[2500]
    assert web.sent < 500_000


@pytest.mark.parametrize("form", [TOKENS, SAVED], ids=suffix_of)
def test_shuffled_rows_are_fetched_side_by_side_and_alone(form, web, tmp_path):
    form.write(path := tmp_path / f"a{form.suffix}", range(20_000))
    iterator, expected = (iter(form.read(each).shuffle(seed=1)) for each in (f"{web.url}/{path.name}", path))
    assert plain([next(iterator)]) == plain([next(expected)])
    web.requests.clear()
    web.hold_until(16)
    assert plain(next(iterator) for _ in range(64)) == plain(next(expected) for _ in range(64))
    assert web.most_held >= 16
    assert max(request.size for request in web.requests) <= 1024


@pytest.mark.parametrize("form", [TOKENS, SAVED], ids=suffix_of)
def test_rows_in_order_are_fetched_in_large_ranges(form, web, tmp_path):
    elements = form.write(tmp_path / f"a{form.suffix}", range(3000), noise)
    assert plain(form.read(f"{web.url}/a{form.suffix}")) == plain(elements)
    assert len(web.requests) < 60


# Web servers as they are


def test_a_server_that_ignores_ranges_gives_the_same_lines(web, tmp_path):
    lines = LINES.write(tmp_path / "a.txt", range(200), noise)
    web.origin.ranges = False
    dataset = ckptds.read_lines(f"{web.url}/a.txt")
    assert list(restored(dataset, state_at(dataset, 150))) == lines[150:]


def test_a_large_file_needs_a_server_that_honours_ranges(web, write, monkeypatch):
    monkeypatch.setattr("ckptds.storage.web.MOST_WITHOUT_RANGES", 3)
    dataset = ckptds.read_lines(f"{web.url}/{write('a line').name}")
    assert list(dataset) == ["a line"]
    web.origin.ranges = False
    with pytest.raises(OSError, match="range requests"):
        list(dataset)


def test_a_server_that_compresses_on_the_fly_is_asked_not_to(web, tmp_path):
    lines = LINES.write(tmp_path / "a.txt", range(200), noise)
    web.origin.compresses = True
    assert list(ckptds.read_lines(f"{web.url}/a.txt")) == lines


def test_a_listing_keeps_its_protocol_and_a_missing_file_is_an_error_at_once(store, write):
    write("", "d/a.txt")
    store.upload()
    assert list(read(store, "d/*.txt", Dataset.list_files)) == [f"{store.root}/d/a.txt"]
    assert list(read(store, "d/a.txt")) == []
    cases = [("b.txt", r"no file matches .*b\.txt"), ("*.csv", "no file"), ("e/*", "no file")]
    for name, message in [*cases, ("", "is a folder"), ("d/", "is a folder"), ("d", "is a folder")]:
        with pytest.raises(FileNotFoundError, match=message):
            read(store, name)


@pytest.mark.parametrize("pattern", ["**", "**/*.txt", "*/*", "*/.*", ".h/*", "*/**/[bc].txt", "d*/e/c.txt", "m/*/*"])
def test_a_glob_matches_the_same_files_everywhere(pattern, store, write, tmp_path):
    import glob

    for name in ["a.txt", "d/b.txt", "d/.b.txt", "d/e/c.txt", ".h/c.txt", "d/.h/c.txt", "d2/x.csv"]:
        write(name, name)
    for number in range(20):
        write(f"m/{number}/x", f"m/{number}/x")
    store.upload()
    found = glob.glob(pattern, root_dir=tmp_path, recursive=True)
    expected = sorted(name for name in found if (tmp_path / name).is_file())
    assert list(ckptds.read_lines(tmp_path / pattern)) == expected
    urls = read(store, pattern, Dataset.list_files)._stage.paths
    assert [url.removeprefix(f"{store.root}/") for url in urls] == expected


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_fsspecs_own_caches_work(cache, web, tmp_path):
    lines = LINES.write(tmp_path / "d/a.txt", range(300), noise)
    options = {cache: {"cache_storage": str(tmp_path / "cache")}}
    for name in ["a.txt", "*.txt"]:
        dataset = ckptds.read_lines(f"{cache}::{web.url}/d/{name}", storage_options=options)
        assert list(restored(dataset, state_at(dataset, 200))) == lines[200:]


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_download_into_fsspecs_cache_that_fails_is_not_taken_for_the_file(cache, web, tmp_path):
    lines = LINES.write(tmp_path / "a.txt", range(3000), noise)
    dataset = ckptds.read_lines(f"{cache}::{web.url}/a.txt", storage_options={"cache_storage": str(tmp_path / "c")})
    web.faults += [503, None, None, "cut"]
    assert list(dataset) == lines


def test_a_password_in_an_address_is_used_and_not_shown(web, write, caplog):
    write("a\n", "a.txt")
    web.origin.admits = lambda request: request.headers.get("Authorization") == "Basic bWU6cEBzcw=="
    web.faults.append(503)
    dataset = ckptds.read_lines(web.url.replace("//", "//me:p%40ss@") + "/*.txt")
    assert list(dataset) == ["a"]
    assert "Retry" in caplog.text and "p%40ss" not in f"{caplog.text} {dataset!r} {state_at(dataset, 1)}"


def test_a_member_of_a_zip_is_unpacked_once(store, tmp_path, monkeypatch):
    lines = LINES.write(tmp_path / "a.txt", range(3000), noise)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write(tmp_path / "a.txt", "a.txt")
    store.upload("*.zip")
    unpacked, unpack = [], zipfile.ZipExtFile._read1
    monkeypatch.setattr(zipfile.ZipExtFile, "_read1", lambda *each: unpacked.append(unpack(*each)) or unpacked[-1])
    options = {store.root.partition(":")[0]: store.options}
    assert list(ckptds.read_lines(f"zip://a.txt::{store.root}/a.zip", storage_options=options)) == lines
    assert sum(map(len, unpacked)) <= 2 * (tmp_path / "a.txt").stat().st_size  # Once to identify it, once to read it.


# Credentials


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_signed_address_is_sent_as_given_and_never_stored_or_shown(chain, web, write, caplog):
    state = state_at(ckptds.read_jsonl(write("1\n2\noops\n", "a b.jsonl")), 1)
    web.origin.admits = lambda request: request.path == "/a%20b.jsonl?sig=se%2Fcret%3D"
    web.faults += [503, 503]
    dataset = ckptds.read_jsonl(f"{chain}{web.url}/a b.jsonl?sig=se%2Fcret%3D")
    iterator = restored(dataset, state)
    assert next(iterator) == 2
    texts = [repr(dataset), str(iterator.save_state()), caplog.text]
    for fails in (partial(next, iterator), partial(ckptds.wrap_dataset, dataset)):
        with pytest.raises((ValueError, TypeError), match=r"line 3|never holds credentials") as caught:
            fails()
        texts.append(str(caught.value))
    web.origin.admits = lambda request: False
    with pytest.raises(PermissionError) as caught:
        list(ckptds.read_lines(f"{chain}{web.url}/b?sig=se%2F{'terc'[::-1]}"))
    texts += traceback.format_exception(caught.value)
    assert "cret" not in " ".join(texts)


def test_storage_options_are_in_no_blob(s3, caplog):
    s3.put("a.txt", "a\nb\n")
    dataset = ckptds.read_lines(f"{s3.bucket}/*", storage_options=s3.options)
    s3.faults.append(503)
    iterator = iter(dataset)
    next(iterator)
    blobs = [iterator.save_state(standalone=True), ckptds.wrap_dataset(dataset)]
    assert SECRET not in f"{blobs} {dataset!r} {iterator!r} {caplog.text}"


@pytest.mark.parametrize("given", ["storage_options", "fsspec.config"])
def test_credentials_reach_process_workers(given, web, write, monkeypatch):
    write("a\n", "a.txt"), write("b\n", "b.txt")
    web.origin.admits = lambda request: request.headers.get("Authorization") == "Bearer it"
    options = {"headers": {"Authorization": "Bearer it"}}
    if given == "fsspec.config":
        monkeypatch.setitem(fsspec.config.conf, "http", options)
        options = None
    url, reader = f"{web.url}/*.txt", partial(ckptds.read_lines, storage_options=options)

    def shards(_):
        return Dataset.list_files(url, storage_options=options).flat_map(reader)

    assert list(Dataset.range(1).interleave(shards, 1, num_parallel_calls=1, executor="process")) == ["a", "b"]


def test_a_dataset_that_has_been_read_can_be_pickled_and_forked(web, tmp_path):
    pattern, lines = LINES.shards(tmp_path)
    dataset = ckptds.read_lines(f"{web.url}/{os.path.basename(pattern)}")
    assert next(iter(dataset)) == lines[0]
    assert list(pickle.loads(pickle.dumps(dataset))) == lines
    if (child := os.fork()) == 0:
        try:
            os._exit(list(dataset) != lines)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_saves_to_a_bucket_and_loads_from_it(s3):
    s3.faults += [503]
    Dataset.range(3).map(np.float32).save(f"{s3.bucket}/a", storage_options=s3.options)
    assert list(Dataset.load(f"{s3.bucket}/a", storage_options=s3.options)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retries": -1}, "retries must be at least 0"),
        ({"storage_options": "key=secret"}, "storage_options must be a dict, but got a str$"),
        ({"cache_size": 10}, "pass that too"),
        ({"cache_dir": "s3://a/b"}, "must be a local folder"),
        ({"exclude": [3]}, "each of exclude must be a path"),
        ({"retry": 3}, "no argument named 'retry'"),
    ],
)
def test_bad_options_are_refused(options, message, write):
    with pytest.raises((TypeError, ValueError), match=f"read_lines: .*{message}"):
        ckptds.read_lines(write("a"), **options)
