"""Files that hold the same compare as the same, and a changed value is named."""

import gzip
import io
import json
import os
import pickle
import tarfile
import types
import zipfile
from collections import OrderedDict, deque

import numpy as np
import pytest

import ckptds
from ckptds.testing.drilling.contents import contents


def npz(path, value, variant):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED if variant else zipfile.ZIP_STORED) as archive:
        for name, array in value.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy", (2000 + variant, 1, 1, 0, 0, 0)), "w") as member:
                np.save(member, array)
    assert np.load(path).files == list(value)


def tar_gz(path, value, variant):
    with gzip.GzipFile(path, "wb", mtime=variant) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for name, array in value.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = array.nbytes, variant
            archive.addfile(member, io.BytesIO(array.tobytes()))


def pickled(path, value, variant):
    text = "same text"  # A pickle writes one object that occurs twice otherwise than two equal ones.
    others = [text, text.upper().lower() if variant else text, deque([1]), {1, 2}, np.random.default_rng(0)]
    path.write_bytes(pickle.dumps(types.SimpleNamespace(**value, others=others)))


def as_json(path, value, variant):
    path.write_text(json.dumps({name: array.tolist() for name, array in value.items()}, indent=variant))


def torch_save(path, value, variant):
    torch = pytest.importorskip("torch")
    model = OrderedDict({name: torch.tensor(array).bfloat16() for name, array in value.items()})
    torch.save({"model": model, "loader": ckptds.Loader(ckptds.Dataset.range(3)).state_dict()}, f"{path}{variant}")
    os.replace(f"{path}{variant}", path)  # The archive holds the name that it was saved under.


def safetensors(path, value, variant):
    pytest.importorskip("safetensors.numpy").save_file(value, path, dict.fromkeys("abcdefghijkl", "x"))


def store(path, value, variant):
    for step in range(variant, 3):
        ckptds.CheckpointStore(path).save(step, iter(ckptds.Dataset.range(3)), extra=value)


def folder(path, value, variant):
    (path / "inner").mkdir(parents=True)
    for name, array in value.items():
        np.save(path / "inner" / name, array)


@pytest.mark.parametrize("write", [npz, tar_gz, pickled, as_json, torch_save, safetensors, store, folder])
def test_only_a_changed_value_is_a_difference(tmp_path, write):
    suffix = {as_json: ".json", safetensors: ".safetensors"}.get(write, "")
    found = []
    for variant, last in enumerate([1.0, 1.0, 2.0]):
        write(tmp_path / f"{variant}{suffix}", {"kept": np.arange(3.0), "changed": np.array([0, last])}, variant)
        found.append(contents(tmp_path / f"{variant}{suffix}"))
    assert found[0] == found[1]
    [name] = [name for name in found[0] | found[2] if found[0].get(name) != found[2].get(name)]
    assert "changed" in name


def test_one_value_in_a_large_array_is_a_difference(tmp_path):
    weights, found = np.zeros(3_000_000), []
    for step in range(2):
        weights[1_234_567] = step
        ckptds.CheckpointStore(tmp_path).save(0, iter(ckptds.Dataset.range(3)), extra=weights)
        found.append(contents(tmp_path))
    assert found[0] != found[1]


def test_a_pickle_is_not_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "file").write_bytes(pickle.dumps({"maker": Maker()}))
    assert "['maker']" in contents(tmp_path / "file")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("head", [b"PK\3\4", b"\x1f\x8b", b"\x80\4", b"\x84\xa6ckptds", b""])
def test_a_file_that_only_looks_like_a_format_is_compared_by_its_bytes(tmp_path, head):
    for name, tail in zip("abc", [b"one", b"one", b"two"], strict=True):
        (tmp_path / name).write_bytes(head + tail)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")
