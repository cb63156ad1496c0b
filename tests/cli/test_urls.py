"""`inspect` and `diff` on files in a bucket or on a web server."""

import json
from pathlib import Path

import fsspec
import pytest

import ckptds
from ckptds import CheckpointStore, Dataset


@pytest.fixture
def remote(store, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", store.options)
    return store


def save_run(steps):
    iterator = iter(Dataset.range(9))
    for step in range(1, steps + 1):
        next(iterator)
        path = CheckpointStore("run").save(step, {"data": iterator})
    return path.relative_to(Path.cwd())


def test_a_file_is_shown_as_its_local_copy_is(run, remote):
    Path("a.txt").write_text("a\nb\n")
    ckptds.read_lines("a.txt", index="a.index").save("a.saved")
    names = [save_run(1), "a.index", "a.saved"]
    remote.upload()
    for name in names:
        url = f"{remote.root}/{name}"
        assert json.loads(run("inspect", "--json", url).out) == json.loads(run("inspect", "--json", name).out) | {
            "path": url
        }
        assert run("diff", name, url).status == 0


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_folder_shows_its_newest_whole_checkpoint(run, remote):
    newest = save_run(3)
    newest.write_bytes(newest.read_bytes()[:-1])
    remote.upload()
    found = json.loads(run("inspect", "--json", f"{remote.root}/run").out)
    assert (found["step"], found["position"]) == (2, 2)
    assert [each["name"] for each in found["folder"]["damaged"]] == [newest.name]


def test_a_missing_file_is_named(run, remote):
    status, _, error = run("inspect", f"{remote.root}/nothing")
    assert status == 2 and f"{remote.root}/nothing" in error


def test_a_signature_is_never_shown(run, web):
    path = save_run(1)
    Path("other").write_bytes(b"no checkpoint")
    for name, status in {path: 0, "other": 2, "missing": 2}.items():
        done = run("inspect", f"{web.url}/{name}?signature=se/cret")
        assert done.status == status and "cret" not in done.out + done.err and str(name) in done.out + done.err


def test_an_unknown_protocol_is_named(run):
    status, _, error = run("inspect", "nosuch://bucket/run")
    assert status == 2 and "nosuch" in error
