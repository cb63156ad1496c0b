"""A source with random access as it was: each element has its old index, and is read from wherever it lies today."""

from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ckptds.common.lazy import lazy
from ckptds.errors import MismatchError
from ckptds.files.changes.finding import UNREADABLE
from ckptds.files.changes.history import OldFile, position_in
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.indexing import MAX_INDEX, Indexed, placed, routed
from ckptds.kernel.stage import Indices, arg
from ckptds.plans.old_files.routes import Clock, Gap, Listed
from ckptds.storage.urls import shown

_TODAY, _LOST = -1, -2


class OldList(Listed, Indexed):
    op = "exclude"
    tag = ""
    source: Any = arg()
    files: list[OldFile] = arg()

    @lazy
    def today(self) -> Any:
        return self.source.unskipped if any(file.skips is not None for file in self.files) else self.source

    @lazy
    def _lengths_today(self) -> Indices:
        return np.array(
            [0 if file.number is None else self.today.lengths[file.number] for file in self.files], np.int64
        )

    @lazy
    def _numbers(self) -> Indices:
        return np.array([_TODAY if file.number is None else file.number for file in self.files], np.int64)

    @lazy
    def starts(self) -> Indices:
        both = zip(self.files, self._lengths_today.tolist(), strict=True)
        return np.cumsum([0, *(now if file.length is None else file.length for file, now in both)], dtype=np.int64)

    @lazy
    def _gone(self) -> dict[int, Any]:
        """A source for each file that is gone, once a replay has needed it."""
        return {}

    def count_elements(self) -> int:
        return int(self.starts[-1])

    def left_out_from(self, epoch: Clock, indices: Indices) -> Indices:
        files, records = placed(self.starts, indices)
        positions = np.full_like(indices, MAX_INDEX)
        for number in np.intersect1d(files, self._changed).tolist():
            file, within = self.files[number], files == number
            reasons = [(file.since, within)]
            if file.number is not None:
                reasons.append((file.cut, within & (records >= self._lengths_today[number])))
                if file.skips is not None:
                    bad = getattr(self.source, "skipped_records", {}).get(file.number, ())
                    reasons.append((file.skips, within & np.isin(records, bad)))
            for since, chosen in reasons:
                if since is not None:
                    positions[chosen] = np.minimum(positions[chosen], position_in(since, epoch))
        return positions

    @lazy
    def _changed(self) -> list[int]:
        return [number for number, file in enumerate(self.files) if file.since is not None or file.cut is not None]

    def _places(self, indices: Indices) -> tuple[Indices, Indices]:
        """For each element, the file that is gone or `_TODAY`, and its index in the source of that.

        One that its file no longer has comes with `_LOST` and the file.
        """
        files, records = placed(self.starts, indices)
        numbers = self._numbers[files]
        is_listed, lengths = numbers >= 0, self._lengths_today[files]
        for file in np.unique(files[~is_listed]).tolist():
            lengths[files == file] = _readable(self._source_of(file))
        is_lost = records >= lengths
        return (
            np.where(is_lost, _LOST, np.where(is_listed, _TODAY, files)),
            np.where(is_lost, files, records + is_listed * self.today.starts[numbers]),
        )

    def _source_of(self, file: int) -> Any:
        if file != _TODAY and file not in self._gone:
            self._gone[file] = self.today.over([self.files[file].path])
        return self._gone.get(file, self.today)

    def where_is(self, index: int) -> tuple[Any, int]:
        """A source that has this element, and its index there."""
        files, indices = self._places(np.array([index], np.int64))
        if files[0] == _LOST:
            raise self._lost(int(indices[0]))
        return self._source_of(int(files[0])), int(indices[0])

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        def lost(file: int) -> NoReturn:
            raise self._lost(file)

        def read(file: int, own: Indices) -> Chunk:
            if file == _LOST:  # It raises only if it is taken, so a replay does not depend on how far it fetches ahead.
                return Chunk(len(own), partial(map, lost, own.tolist()))
            chunk: Chunk = self._source_of(file).read_forward(ctx, self, own)
            return chunk

        return routed(*self._places(indices), read)

    def _lost(self, file: int) -> MismatchError:
        return MismatchError(
            f"cannot restore: {shown(self.files[file].path)} no longer has an element that a buffer held. "
            "Bring back the file as it was, or pass adapt=True to go on without the buffer's elements."
        )

    def __repr__(self) -> str:
        return repr(self.source)


def _readable(source: Any) -> int:
    with suppress(*UNREADABLE):
        return int(source.count_elements())
    return 0


class OldPaths(OldList):
    """For `list_files`, where each file is one element."""

    @lazy
    def yields_gaps(self) -> bool:
        return bool(self.source.yields_gaps)

    def count_elements(self) -> int:
        return len(self.files)

    def left_out_from(self, epoch: Clock, indices: Indices) -> Indices:
        clocks = (self.files[index].since for index in indices.tolist())
        return np.array([MAX_INDEX if since is None else position_in(since, epoch) for since in clocks], np.int64)

    def where_is(self, index: int) -> tuple[Any, int]:
        return self.source.over([self.files[index].path]), 0

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        files, gaps = [self.files[index] for index in indices.tolist()], self.yields_gaps
        return Chunk.of(
            [Gap(file.path, file.since) if gaps and file.since is not None else file.path for file in files]
        )
