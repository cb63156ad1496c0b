"""`CheckpointStore` on a real S3 server on loopback."""

import gc

import numpy as np
import pytest

from ckptds import CheckpointStore, CheckpointWarning, CorruptBlobError, Dataset
from ckptds.storage.access import Access
from ckptds.storage.folders import folder_at
from tests.codec.forging import forge
from tests.servers import SECRET


def run_at(position, size=3):
    it = iter(Dataset.range(100))
    it.advance(position)
    return {"data": it, "w": np.full(size, position)}


def store_in(s3, **options):
    return CheckpointStore(f"{s3.bucket}/run/", storage_options=s3.options, **options)


def client(s3):
    return pytest.importorskip("s3fs").S3FileSystem(**s3.options, use_listings_cache=False)


def names(s3):
    return sorted(path.rpartition("/")[2] for path in client(s3).find(s3.bucket))


def restored(store, size=3):
    run = run_at(0, size)
    return store.restore(run).step, run["data"].position, set(run["w"].tolist())


def test_the_newest_wins_and_old_ones_are_pruned(s3):
    reader, writer = store_in(s3), store_in(s3, keep=2)
    assert reader.restore(run_at(0)) is None
    s3.put("run/notes.txt", "mine")
    for step in (1, 2, 10):
        path = writer.save(step, run_at(step))
        assert restored(reader) == (step, step, {step})
    assert path == reader.restore(run_at(0)).path == f"{s3.bucket}/run/checkpoint-00000003-step-10.ckpt"
    assert names(s3) == ["checkpoint-00000002-step-2.ckpt", "checkpoint-00000003-step-10.ckpt", "notes.txt"]
    assert SECRET not in repr(writer)


@pytest.mark.parametrize("damaged", [b"", b"\x84\xa6ckptds\xaacheckpoint"])
def test_a_damaged_object_is_passed_over_and_crowds_out_no_whole_one(damaged, s3):
    store = store_in(s3, keep=2)
    store.save(1, run_at(1))
    s3.put("run/checkpoint-00000002-step-2.ckpt", damaged)
    with pytest.warns(CheckpointWarning, match="falling back to step 1"):
        assert restored(store) == (1, 1, {1})
    store.save(3, run_at(3))
    assert len(names(s3)) == 3
    store.save(4, run_at(4))
    assert names(s3) == ["checkpoint-00000003-step-3.ckpt", "checkpoint-00000004-step-4.ckpt"]


def test_an_object_from_a_newer_format_is_neither_passed_over_nor_deleted(s3):
    s3.put("run/checkpoint-00000001-step-1.ckpt", forge("checkpoint", b"\xc0", version=9))
    with pytest.raises(CorruptBlobError, match="upgrade"):
        store_in(s3).restore(run_at(0))
    store_in(s3, keep=1).save(2, run_at(2))
    assert len(names(s3)) == 2


def test_an_interrupted_upload_leaves_no_object_and_no_parts(s3):
    def produce(write):
        write(bytes(6 * 2**20))
        assert (names(s3), len(client(s3).list_multipart_uploads(bucket))) == ([], 1)
        write(b"more")
        raise KeyboardInterrupt

    bucket = s3.bucket.removeprefix("s3://")
    folder = folder_at(s3.bucket, Access(s3.options | {"default_block_size": 5 * 2**20}))
    with pytest.raises(KeyboardInterrupt):
        folder.write("a", produce)
    gc.collect()
    assert (names(s3), client(s3).list_multipart_uploads(bucket)) == ([], [])


def test_saves_and_restores_outlast_faults(s3, caplog):
    options = s3.options | {"default_block_size": 5 * 2**20, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
    store = CheckpointStore(s3.bucket, keep=1, storage_options=options, retries=30)
    s3.fail(0.15, kinds=(429, 503, "cut"))
    for step, size in [(1, 3), (2, 10**6), (3, 3), (4, 3)]:
        store.save(step, run_at(step, size))
        assert restored(store, size) == (step, step, {step})
    s3.fail(0)
    assert s3.injected > 3
    assert [name.partition("-step-")[2] for name in names(s3)] == ["4.ckpt"]


@pytest.mark.parametrize("denied", ["list-type", "step-2"])
def test_what_cannot_be_listed_or_read_is_an_error_and_never_a_fresh_start_or_an_older_step(denied, s3):
    store = store_in(s3)
    store.save(1, run_at(1)), store.save(2, run_at(2))
    s3.rule = lambda request: 403 if denied in request.path else None
    with pytest.raises(PermissionError, match="storage_options"):
        store.restore(run_at(0))


def test_a_save_makes_no_bucket(s3):
    with pytest.raises(FileNotFoundError, match="no such bucket"):
        CheckpointStore("s3://mistyped/run", storage_options=s3.options).save(1, run_at(1))


@pytest.mark.parametrize("protocol", ["memory", "file", "local"])
def test_other_file_systems_work_too(protocol, tmp_path):
    store = CheckpointStore(f"{protocol}://{tmp_path}/new/run", keep=1)
    for step in (1, 2):
        store.save(step, run_at(step))
    assert restored(store) == (2, 2, {2})
