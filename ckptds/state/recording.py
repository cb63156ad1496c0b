"""What a program's iterators tell the drill that started it: each batch, each save and each restore.

The drill names a folder in the environment. Without one, `recorded` leaves the iterator's class as it is.
"""

import dataclasses
import functools
import os
import re
import sys
import time
from collections.abc import Mapping
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from ckptds.common.processes import is_foreign_worker, launched_rank
from ckptds.common.tensors import numpy_view
from ckptds.elements.nest import is_torch_tensor
from ckptds.identity.content import content_digest

VARIABLE = "CKPTDS_DRILL"
LOG, ORDERS, RELEASE = "log", "orders", "release"
"""The folder's files. Orders are a rank, the batch at which it waits for release, and the pipelines not to count."""

_INSIDE = tuple(f"ckptds.{name}." for name in ("files", "identity", "kernel", "ops", "parallel", "plans", "restoring"))

_Class = TypeVar("_Class", bound=type)


def recorded(cls: _Class) -> _Class:
    """Under a drill, make the iterator class log its work."""
    if (folder := os.environ.get(VARIABLE)) and os.path.isdir(folder):  # A launcher may copy it to another machine.
        drill_log = _DrillLog(folder)
        for method, kind in [("__next__", "batch"), ("save_state", "save"), ("restore_state", "restore")]:
            setattr(cls, method, drill_log.wrap(getattr(cls, method), kind))
    return cls


class _DrillLog:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._log = os.open(os.path.join(folder, LOG), os.O_WRONLY | os.O_APPEND)
        with open(os.path.join(folder, ORDERS)) as file:
            rank, batch, *self._uncounted = file.read().split()
        self._rank, self._batches_left = int(rank), int(batch)

    def wrap(self, method: Any, kind: str) -> Any:
        @functools.wraps(method)
        def logged(iterator: Any, *args: Any, **kwargs: Any) -> Any:
            began = time.monotonic()
            result = method(iterator, *args, **kwargs)
            if _called_by_the_program():
                self._write(kind, iterator, content_digest(_plain(result)) if kind == "batch" else "-", began)
            return result

        return logged

    def _write(self, kind: str, iterator: Any, digest: str, began: float) -> None:
        position, _, stream = iterator._runner.at
        if "_drill_names" not in vars(iterator):
            text = re.sub(r"0x[0-9a-f]+", "", repr(iterator._stage))
            iterator._drill_names = content_digest(text), content_digest(re.sub(r"\d+", "", text))
        name, family = iterator._drill_names
        rank = _rank(iterator._stage)
        line = f"{name} {family} {rank} {stream.epoch} {position} {digest} {began} {time.monotonic()}\n"
        os.write(self._log, f"{kind} {line}".encode())
        if kind == "batch" and rank == self._rank and name not in self._uncounted:
            self._batches_left -= 1
            if self._batches_left == 0:
                os.write(self._log, f"wait {line}".encode())
                while not os.path.exists(os.path.join(self._folder, RELEASE)):
                    time.sleep(0.005)


def _called_by_the_program() -> bool:
    """Not by another pipeline, nor in a `DataLoader`'s worker, which reads ahead of what the program has used."""
    if is_foreign_worker():
        return False
    frame: FrameType | None = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(_INSIDE):
        frame = frame.f_back
    return frame is None


def _rank(stage: Any) -> int:
    if (rank := launched_rank()) is not None:
        return rank
    return next((int(each.rank) for each in stage.walk() if each.op == "distribute"), 0)


def _plain(value: Any) -> Any:
    """The value in types whose content `content_digest` reads. It knows other objects by their class alone."""
    if isinstance(value, str | bytes | int | float | np.ndarray | np.generic):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if is_torch_tensor(value):
        parts = value.unbind() if value.is_nested else [value.detach().cpu().to_dense().resolve_conj().resolve_neg()]
        as_bytes = sys.modules["torch"].uint8
        flat = [numpy_view(part.detach().cpu().reshape(-1).contiguous().view(as_bytes)) for part in parts]
        return [str(value.dtype), [list(part.shape) for part in parts], flat]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare}
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        return np.asarray(value)
    return value
