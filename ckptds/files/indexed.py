"""Random access over several files, each of which knows its length."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any, ClassVar, TypeVar

import numpy as np

from ckptds.common.sharing import Findings
from ckptds.errors import DataError
from ckptds.files.changes.by_index import OldList
from ckptds.files.changes.lengths import length_sums
from ckptds.files.source import FileSource
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.data import Arguments
from ckptds.kernel.indexing import Indexed, placed
from ckptds.kernel.stage import Indices, Role
from ckptds.plans.old_files.routes import Clock, Listed
from ckptds.storage.paths import shown
from ckptds.storage.tasks import side_by_side

T = TypeVar("T")

_MOST_OPEN = 8192
"""This bounds memory alone: a `Stored` keeps no descriptor when those are scarce."""
_LONGEST_STRIDE = 8
_BLOCK = 4096


class _OpenFiles(Findings):
    """The files that an iterator has used last. One that drops out closes when its last reader lets go of it."""

    def __init__(self) -> None:
        super().__init__(_MOST_OPEN)

    rest = Findings.close


def kept_open(ctx: Context, key: Hashable, open_file: Callable[[], T]) -> T:
    """A file that stays open between calls. A restore or a reset opens it anew, since it may have been replaced."""
    return ctx.resources.get("open files", _OpenFiles).get((key, ctx.restore), open_file)


def _let_go(ctx: Context, key: Hashable) -> None:
    ctx.resources.get("open files", _OpenFiles).drop((key, ctx.restore))


class IndexedFiles(FileSource, Indexed):
    """Subclasses write `open_file`, which returns an object with `len` and `read(index)`."""

    grows_at_the_end: ClassVar[bool] = False
    """A file that has become longer is taken to have kept its first elements."""

    def open_file(self, number: int) -> Any:
        raise NotImplementedError

    def arguments(self) -> Arguments:
        arguments = super().arguments()
        with suppress(DataError):  # It is raised when the source is first read, if it ever is.
            arguments["lengths"] = length_sums(self.lengths)
        return arguments

    def during(self, epoch: Clock) -> Listed:
        return OldList(self, files) if (files := self.old_list(epoch)) else self

    def read_forward(self, ctx: Context, owner: Hashable, indices: Indices) -> Chunk:
        """`fetch`, which must also serve a source that is not indexable, if `owner` asks for ascending indices."""
        return self.fetch(ctx, indices)

    @cached_property
    def lengths(self) -> list[int]:
        key = "lengths", self.op, repr(self.fields(Role.SHAPING))
        return self.paths.findings.get(key, lambda: self.paths.each(lambda number: len(self.open_file(number))))

    @cached_property
    def starts(self) -> Indices:
        """The index of each file's first element, and then the total."""
        return np.cumsum([0, *self.lengths], dtype=np.int64)

    def count_elements(self) -> int:
        return int(self.starts[-1])

    def route(self, indices: Indices) -> tuple[Indices, Indices]:
        """The file that each index falls in, and its index there."""
        return placed(self.starts, indices)

    def file(self, ctx: Context, number: int) -> Any:
        return kept_open(ctx, (self, number), lambda: self._reopen(number))

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        return Chunk(len(indices), partial(self._rows, ctx, indices))

    def _rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        places = zip(*(part.tolist() for part in self.route(indices)), strict=True)
        remote = self.paths.remote
        if remote and not _in_sequence(indices):
            yield from self._scattered(ctx, places)
            return
        current, file = -1, None
        for number, index in places:
            if file is None or number != current:
                current, file = number, self.file(ctx, number)
                if remote:  # With what it had fetched ahead.
                    _let_go(ctx, (self, number - 1))
            yield file.read(index)

    def _scattered(self, ctx: Context, places: Iterator[tuple[int, int]]) -> Iterator[Any]:
        """Side by side, except that threads would only slow down what the cache holds."""

        def read(place: tuple[int, int]) -> Any:
            return self.file(ctx, place[0]).read(place[1])

        while block := list(islice(places, _BLOCK)):
            at_hand = all(self.paths.opener.is_copied(number) for number, _ in block)
            yield from (map if at_hand else side_by_side)(read, block)

    def _reopen(self, number: int) -> Any:
        file = self.open_file(number)
        if len(file) != (expected := self.starts[number + 1] - self.starts[number]):
            raise changed_length(self, self.paths[number], len(file), int(expected))
        return file


def _in_sequence(indices: Indices) -> bool:
    """Then a file fetches large ranges for them by itself."""
    steps = np.diff(indices)
    return len(steps) > 0 and steps.min() > 0 and steps.mean() <= _LONGEST_STRIDE


def changed_length(stage: FileSource, path: str, length: int, expected: int) -> DataError:
    return DataError(
        f"{stage.op}: {shown(path)} has {length} elements, but had {expected} when the dataset was first measured. "
        "Bring back the file, or build the dataset again and restore with adapt=True."
    )
