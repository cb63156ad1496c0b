"""One interface over each library's way of saving and restoring an iterator."""

import json
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Running(NamedTuple):
    elements: Iterator[Any]
    save: Callable[[], bytes]


def ours(ds: Any, blob: bytes | None) -> Running:
    it = iter(ds)
    if blob:
        it.restore_state(blob)
    return Running(it, it.save_state)


def tf_data(ds: Any, blob: bytes | None) -> Running:
    import tensorflow as tf

    it = ds.as_numpy_iterator()
    if blob:
        it.restore(tf.constant(blob))
    return Running(it, lambda: it.save().numpy())


def grain(ds: Any, blob: bytes | None) -> Running:
    it = iter(ds)
    if blob:
        it.set_state(json.loads(blob))
    return Running(it, lambda: json.dumps(it.get_state()).encode())


def datasets(ds: Any, blob: bytes | None, iterate: Callable[[Any], Iterator[Any]]) -> Running:
    if blob:
        ds.load_state_dict(pickle.loads(blob))
    return Running(iterate(ds), lambda: pickle.dumps(ds.state_dict()))
