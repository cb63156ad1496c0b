"""One interface over each library's way of saving and restoring an iterator."""

import json
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_TF_PREFIX = "ram://ckptds/state"
_TF_FILES = [f"{_TF_PREFIX}.index", f"{_TF_PREFIX}.data-00000-of-00001"]


class Running(NamedTuple):
    elements: Iterator[Any]
    save: Callable[[], bytes]


def ours(ds: Any, blob: bytes | None) -> Running:
    it = iter(ds)
    if blob:
        it.restore_state(blob)
    return Running(it, it.save_state)


def tf_data(ds: Any, blob: bytes | None) -> Running:
    """`tf.train.Checkpoint` knows only files, so they pass through TensorFlow's in-memory file system."""
    import tensorflow as tf

    checkpoint = tf.train.Checkpoint(iterator=(it := iter(ds)))

    def remove_files() -> None:
        for path in _TF_FILES:
            tf.io.gfile.remove(path)

    def save() -> bytes:
        checkpoint.write(_TF_PREFIX)
        contents = [tf.io.read_file(path).numpy() for path in _TF_FILES]
        remove_files()
        return pickle.dumps(contents)

    if blob:
        for path, content in zip(_TF_FILES, pickle.loads(blob), strict=True):
            tf.io.write_file(path, content)
        checkpoint.read(_TF_PREFIX).assert_consumed()
        remove_files()
    return Running(it, save)


def grain(ds: Any, blob: bytes | None) -> Running:
    it = iter(ds)
    if blob:
        it.set_state(json.loads(blob))
    return Running(it, lambda: json.dumps(it.get_state()).encode())


def datasets(ds: Any, blob: bytes | None, iterate: Callable[[Any], Iterator[Any]]) -> Running:
    if blob:
        ds.load_state_dict(pickle.loads(blob))
    return Running(iterate(ds), lambda: pickle.dumps(ds.state_dict()))
