"""Lists of thousands of files: what they cost, and what a restore still notices."""

import json
import resource
import subprocess
import sys
import warnings
from functools import partial
from itertools import islice

import numpy as np
import pytest

import ckptds
from ckptds import Dataset
from ckptds.storage.stored import Local
from tests.files.formats import PARQUET, SAVED, TOKENS, plain, state_at
from tests.helpers import ROOT, restored


def write_shards(folder, count, lines=3):
    folder.mkdir(exist_ok=True)
    for shard in range(count):
        rows = ({"tokens": [shard + 1] * (2 + line)} for line in range(lines))
        (folder / f"{shard:04}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def in_parts(read):
    return Dataset.partitioned(lambda i: read().shard(64, i).map(lambda row: row["tokens"][0]).batch(1), 64)


@pytest.mark.parametrize(
    ("store", "names"), [("s3", "*"), ("web", "*"), ("web", "{0000..1999}.jsonl")], indirect=["store"]
)
def test_two_thousand_shards_start_and_restore_in_tens_of_requests(names, store, tmp_path):
    write_shards(tmp_path / "d", 2000)
    store.upload()
    local = ckptds.read_jsonl(tmp_path / "d" / names)
    remote = partial(ckptds.read_jsonl, f"{store.root}/d/{names}", storage_options=store.options)
    rows = list(local)
    with iter(remote()) as iterator:
        assert next(iterator) == rows[0]
        assert len(store.requests) <= 25
        iterator.advance(9)
        state = iterator.save_state()
    assert next(restored(local, state)) == rows[10]
    state = state_at(local, 4000)
    store.requests.clear()
    assert next(restored(remote(), state)) == rows[4000]
    assert len(store.requests) <= 40


def test_a_loader_does_not_ask_for_a_length_that_takes_every_footer(web, tmp_path):
    PARQUET.shards(tmp_path, [2] * 100)
    next(iter(ckptds.Loader(ckptds.read_parquet(f"{web.url}/*").shuffle(4).batch(2))))
    assert len(web.requests) < 30


def test_parts_list_and_examine_a_remote_list_once(s3, tmp_path):
    write_shards(tmp_path / "d", 100, lines=64)
    for path in (tmp_path / "d").iterdir():
        s3.put(path.name, path.read_bytes())
    next(iter(in_parts(partial(ckptds.read_jsonl, f"{s3.bucket}/*", storage_options=s3.options))))
    assert sum("list-type" in request.path for request in s3.requests) <= 3
    assert sum(request.path.endswith("0099.jsonl") for request in s3.requests) == 1


@pytest.mark.parametrize("shape", ["parts", "captured", "interleave", "mixture"])
def test_a_local_list_is_examined_once_and_not_again_after_an_error(shape, tmp_path, monkeypatch):
    write_shards(tmp_path, 200, lines=64)
    read, opened, init = partial(ckptds.read_jsonl, tmp_path / "*"), [], Local.__init__
    monkeypatch.setattr(Local, "__init__", lambda self, path: (opened.append(path), init(self, path))[1])
    whole, errors = read(), [OSError("passing")]
    dataset = {
        "parts": lambda: in_parts(read),
        "captured": lambda: in_parts(lambda: whole),
        "interleave": lambda: Dataset.range(64).interleave(lambda i: read().shard(64, i), 64),
        "mixture": lambda: Dataset.sample_from_datasets([read().shard(64, i) for i in range(64)]),
    }[shape]()

    def failing_once(element):
        if errors and iterator.position == 70:
            raise errors.pop()
        return element

    iterator = iter(dataset.map(failing_once))
    with pytest.raises(OSError, match="passing"):
        list(iterator)
    next(iterator)
    assert opened.count(str(tmp_path / "0198.jsonl")) == 1 + (shape == "captured")  # And for the fingerprint.


def test_a_missing_shard_is_an_error_at_once_in_a_listing_and_else_when_it_is_reached(store, tmp_path):
    write_shards(tmp_path / "d", 100, lines=1)
    (tmp_path / "d/0005.jsonl").unlink()
    store.upload()
    read, found = partial(ckptds.read_jsonl, f"{store.root}/d/{{0000..0099}}.jsonl", storage_options=store.options), []
    with pytest.raises(FileNotFoundError, match=r"0005\.jsonl"):
        for row in read():
            found.append(row)
    assert len(found) == (5 if store.root.startswith("http") else 0)
    assert len(store.requests) < 40
    assert list(read(exclude="0005.jsonl")) == list(ckptds.read_jsonl(tmp_path / "d/*"))


def test_a_bucket_that_may_not_be_listed_is_sampled(s3):
    for number in range(100):
        s3.put(f"{number}.txt", str(number))
    s3.rule = lambda request: 403 if "list-type" in request.path else None
    dataset = ckptds.read_lines(f"{s3.bucket}/{{0..99}}.txt", storage_options=s3.options)
    assert next(restored(dataset, state_at(dataset, 2))) == "2"
    assert len(s3.requests) < 50


@pytest.mark.parametrize("text", ["b", "longer"])
def test_any_rewritten_object_of_a_long_list_is_noticed_and_named(text, s3):
    for number in range(100):
        s3.put(f"{number:02}.txt", "a")
    dataset = ckptds.read_lines(f"{s3.bucket}/*.txt", storage_options=s3.options)
    state = state_at(dataset, 1)
    s3.put("50.txt", text)
    with pytest.raises(ckptds.MismatchError, match=rf"reads {s3.bucket}/50\.txt, whose content has changed"):
        restored(dataset, state)
    s3.put("50.txt", "a")
    assert next(restored(dataset, state)) == "a"


@pytest.mark.thorough
def test_a_job_has_the_same_stream_when_one_request_in_twenty_fails(store, tmp_path, monkeypatch):
    monkeypatch.setattr("ckptds.storage.clients.STALL_SECONDS", 0.2)
    write_shards(tmp_path / "a", 900, lines=2), write_shards(tmp_path / "b", 100)
    store.upload()
    store.fail(0.05)

    def job(root, **options):
        read = partial(ckptds.read_jsonl, **options)
        shards = Dataset.list_files(f"{root}/b/*", shuffle=True, **options).interleave(read, 4)
        mixed = Dataset.sample_from_datasets([read(f"{root}/a/*"), shards], [0.85, 0.15])
        return mixed.shuffle(50).map(lambda row: np.array(row["tokens"])).pack(32)

    expected, remote = plain(job(tmp_path)), partial(job, store.root, storage_options=store.options)
    expected = expected[: 50 if store.options else None]  # moto is slow, so only the web server is read to the end.
    with iter(remote()) as iterator:
        found, state = list(islice(iterator, 25)), iterator.save_state()
    assert plain([*found, *islice(restored(remote(), state), len(expected) - 25)]) == expected
    assert store.injected > 10


def nested(url):
    """Two buffers outside inner datasets, so that a state holds only a digest of their descriptions."""
    inner = Dataset.range(2).interleave(lambda i: ckptds.read_lines(url).shard(2, i), 2)
    return inner.shuffle(5).shuffle(7).shuffle(3)


@pytest.mark.thorough
@pytest.mark.parametrize("where", ["disk", "web"])
def test_what_format_1_stored_about_a_long_list_still_verifies(where, web, write, tmp_path):
    folder = ROOT / "tests/golden/v1/long"
    for number in range(70):
        write(f"{number}a\n{number}b\n", f"d/{number:02}.txt")
    url = f"{tmp_path if where == 'disk' else web.url}/d/*.txt"
    cache = write((folder / "lines.cache").read_bytes(), "lines.cache")
    assert len(list(ckptds.read_lines(url).cache(cache))) == 140
    pipelines = {"plain": ckptds.read_lines(url), "nested": nested(url)}
    for name, dataset in pipelines.items():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*captured values differ")  # It captures another URL.
            iterator = restored(dataset, (folder / f"{name}.state").read_bytes())
        next(iterator)
        assert list(restored(dataset, iterator.save_state())) == (folder / f"{name}.txt").read_text().split()[1:]
    write("33c\n33b\n", "d/33.txt")
    with pytest.raises(ckptds.MismatchError, match="another pipeline filled it"):
        list(ckptds.read_lines(url).cache(cache))
    with pytest.raises(ckptds.MismatchError, match="content has changed"):
        restored(pipelines["plain"], (folder / "plain.state").read_bytes())


def test_inner_datasets_over_a_long_list_move_between_disk_and_web(web, write, tmp_path):
    for number in range(70):
        write(f"{number}a\n{number}b\n", f"d/{number:02}.txt")
    local, remote = nested(f"{tmp_path}/d/*.txt"), nested(f"{web.url}/d/*.txt")
    rest = list(local)[120:]
    assert list(restored(remote, state_at(local, 120))) == rest
    assert list(restored(local, state_at(remote, 120))) == rest


@pytest.mark.parametrize("form", [TOKENS, SAVED], ids=["tokens", "load"])
def test_a_shuffle_over_many_files_reads_little_more_than_its_elements(form, tmp_path, reads, monkeypatch):
    monkeypatch.setattr("ckptds.storage.stored._MOST_DESCRIPTORS", 16)
    pattern, elements = form.shards(tmp_path, [20] * 200)
    iterator = iter(form.read(pattern).shuffle(seed=3))
    found = list(islice(iterator, 3000))
    reads.clear()
    found += iterator
    assert plain(found) == plain(Dataset.from_sequence(elements).shuffle(seed=3))
    assert sum(reads) < 1000 * (1100 if form is TOKENS else 100)


@pytest.mark.thorough
def test_more_files_may_be_open_than_the_process_has_descriptors(tmp_path):
    write_shards(tmp_path, 1100)
    for number in range(1100):
        np.full(8, number, "uint16").tofile(tmp_path / f"{number}.bin")
    script = f"""
import glob, resource, ckptds
from ckptds import Dataset
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, {resource.getrlimit(resource.RLIMIT_NOFILE)[1]}))
texts, bins = sorted(glob.glob("{tmp_path}/*.jsonl")), sorted(glob.glob("{tmp_path}/*.bin"))
for dataset, count in [
    (Dataset.sample_from_datasets([ckptds.read_jsonl(path) for path in texts]), 3300),
    (Dataset.sample_from_datasets([ckptds.read_tokens(path, 2, "uint16").map(list) for path in bins]), 4400),
    (Dataset.list_files(texts).interleave(ckptds.read_jsonl, 600), 3300),
]:
    iterator = iter(dataset)
    assert len([next(iterator) for _ in range(1500)]) == 1500
    state = iterator.save_state()
    expected = [next(iterator) for _ in range(100)]
    iterator.restore_state(state)
    rest = list(iterator)
    assert rest[:100] == expected and len(rest) == count - 1500
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_file_that_keeps_no_descriptor_notices_that_it_was_replaced(write, monkeypatch):
    monkeypatch.setattr("ckptds.storage.stored._MOST_DESCRIPTORS", 0)
    iterator = iter(ckptds.read_lines(path := write("a\n" * 50_000)))
    next(iterator)
    write("a\n" * 5000 + "b\n" * 45_000, "new").rename(path)
    with pytest.raises(OSError, match="replaced while it was being read"):
        list(iterator)
