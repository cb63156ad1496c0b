"""Data and indexes on a web server and in S3, both real and on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptds
from ckptds import DataError, Dataset
from ckptds.files.indexes import building
from tests.files.formats import COMPRESSED, PARQUET, STREAMS, noise, state_at, suffix_of
from tests.helpers import restored

JSONL = STREAMS[1]


@pytest.mark.parametrize("form", [*STREAMS[1:5], STREAMS[6], PARQUET, COMPRESSED[3]], ids=suffix_of)
def test_remote_files_are_indexed_and_a_state_moves_from_local_copies(form, web, tmp_path):
    elements = [*form.write(tmp_path / f"0{form.suffix}", range(12), noise)]
    elements += form.write(tmp_path / f"1{form.suffix}", range(12, 24), noise)
    local, remote = (
        form.read(f"{root}/*{form.suffix}", index=form is PARQUET or tmp_path / name)
        for root, name in ((tmp_path, "local"), (web.url, "remote"))
    )
    assert list(remote) == elements
    if form not in COMPRESSED:
        local, remote = local.shuffle(), remote.shuffle()
        elements = [elements[index] for index in Dataset.range(24).shuffle()]
    assert list(restored(remote, state_at(local, 6))) == elements[6:]


def test_an_uploaded_index_lists_nothing_and_a_rank_fetches_only_its_own(store, tmp_path):
    elements = JSONL.write(tmp_path / "data/a.jsonl", range(60), lambda n: noise(n, 20_000))
    ckptds.read_jsonl(tmp_path / "data/*.jsonl", index=tmp_path / "a.index")
    store.upload()
    ds = ckptds.read_jsonl(f"{store.root}/data/*.jsonl", index=f"{store.root}/a.index", storage_options=store.options)
    order = [elements[index] for index in Dataset.range(60).shuffle()]
    assert list(ds.shuffle().batch(10, collate=list).distribute(10, 3)) == [[each] for each in order[3::10]]
    assert all(request.path.endswith(("a.index", "a.jsonl")) for request in store.requests)
    assert store.sent < (tmp_path / "data/a.jsonl").stat().st_size / 3


def test_an_index_in_a_bucket_is_built_once_updated_and_outlives_a_dead_builder(s3, monkeypatch):
    monkeypatch.setattr("ckptds.files.indexes.locking.HEARTBEAT", 0.1)
    scans, scan, together = [], building.scan, threading.Barrier(3)
    monkeypatch.setattr(building, "scan", lambda *arguments: scans.append(1) or scan(*arguments))
    s3.put("data/b.txt", "1\n2\n")
    index = f"{s3.bucket}/a.index"

    def read(**options):
        return ckptds.read_lines(f"{s3.bucket}/data/*", storage_options=s3.options, **options)

    def rank(_):
        together.wait()
        return read(index=index)

    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(rank, range(3)))
    assert [list(each) for each in datasets] == [["1", "2"]] * 3 and len(scans) == 1
    s3.put("data/a.txt", "0\n")
    s3.put(".a.index.lock", "left by a builder that was killed")
    assert ckptds.build_index(read(), index)[:3] == (2, 1, 3)
    assert list(read(index=index)) == ["0", "1", "2"] and list(datasets[0]) == ["1", "2"]
    s3.put("data/a.txt", "9\n")
    with pytest.raises(DataError, match=r"a\.txt has changed"):
        read(index=index)


def test_a_remote_index_that_is_replaced_in_mid_run_is_opened_again(web, tmp_path):
    elements = STREAMS[0].write(tmp_path / "data/b.txt", range(3000))
    ckptds.read_lines(tmp_path / "data/*", index=tmp_path / "a.index")
    running = iter(ckptds.read_lines(tmp_path / "data/*", index=f"{web.url}/a.index"))
    assert next(running) == elements[0]
    STREAMS[0].write(tmp_path / "data/a.txt", range(7))
    ckptds.build_index(ckptds.read_lines(tmp_path / "data/*"), tmp_path / "a.index")
    assert list(running) == elements[1:]


def test_an_index_holds_no_credentials_and_is_not_written_to_a_web_server(web, tmp_path, write):
    write("1\n2\n", "a.txt")
    for token in ("first-secret", "second-secret"):
        assert ckptds.read_lines(f"{web.url}/a.txt?token={token}", index=tmp_path / "index")[1] == "2"
    assert b"secret" not in (tmp_path / "index").read_bytes()
    with pytest.raises(ValueError, match="Build it on a disk, and upload it"):
        ckptds.read_lines(f"{web.url}/a.txt", index=f"{web.url}/missing.index")


def test_the_cache_serves_a_second_epoch(web, tmp_path):
    JSONL.write(tmp_path / "a.jsonl", range(40), noise)
    ds = ckptds.read_jsonl(f"{web.url}/a.jsonl", index=tmp_path / "index", cache_dir=tmp_path / "cache").shuffle()
    first = list(ds)
    web.requests.clear()
    assert list(ds.iterator(epoch=0)) == first and web.sent < 100
