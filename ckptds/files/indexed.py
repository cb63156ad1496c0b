"""Random access over several files, each of which knows its length."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ckptds.core.context import Context
from ckptds.core.indexing import Indexed
from ckptds.core.stage import Indices
from ckptds.files.errors import DataError
from ckptds.files.paths import for_each, shown
from ckptds.files.source import FileSource

T = TypeVar("T")

_MOST_OPEN = 128


class _OpenFiles:
    """The files that an iterator has used last. One that drops out closes when its last reader lets go of it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, key: Hashable, open_file: Callable[[], T]) -> T:
        with self._lock:
            file: T | None = self._files.get(key)
            if file is not None:
                self._files.move_to_end(key)
                return file
        file = open_file()
        with self._lock:
            self._files[key] = file
            if len(self._files) > _MOST_OPEN:
                self._files.popitem(last=False)
        return file

    def close(self) -> None:
        with self._lock:
            self._files.clear()

    rest = close


def kept_open(ctx: Context, key: Hashable, open_file: Callable[[], T]) -> T:
    """A file that stays open between calls. A restore or a reset opens it anew, since it may have been replaced."""
    return ctx.resources.get("open files", _OpenFiles).get((key, ctx.restore), open_file)


class IndexedFiles(FileSource, Indexed):
    """Subclasses write `open_file`, which returns an object with `len` and `read(index)`."""

    def open_file(self, path: str) -> Any:
        raise NotImplementedError

    @cached_property
    def starts(self) -> Indices:
        """The index of each file's first element, and then the total."""
        return np.cumsum([0, *for_each(lambda path: len(self.open_file(path)), self.paths)], dtype=np.int64)

    def measure(self) -> int:
        return int(self.starts[-1])

    def route(self, indices: Indices) -> tuple[Indices, Indices]:
        """The file that each index falls in, and its index there."""
        numbers = np.searchsorted(self.starts, indices, side="right") - 1
        return numbers, indices - self.starts[numbers]

    def file(self, ctx: Context, number: int) -> Any:
        return kept_open(ctx, (self, number), lambda: self._reopen(number))

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        current, file = -1, None
        for number, index in zip(*(part.tolist() for part in self.route(indices)), strict=True):
            if file is None or number != current:
                current, file = number, self.file(ctx, number)
            yield file.read(index)

    def _reopen(self, number: int) -> Any:
        file = self.open_file(self.paths[number])
        if len(file) != (expected := self.starts[number + 1] - self.starts[number]):
            raise changed_length(self, self.paths[number], len(file), int(expected))
        return file


def changed_length(stage: FileSource, path: str, length: int, expected: int) -> DataError:
    return DataError(
        f"{stage.op}: {shown(path)} has {length} elements, but had {expected} when the dataset was first measured. "
        "Bring back the file, or build the dataset again."
    )
