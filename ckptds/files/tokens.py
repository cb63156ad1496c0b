"""read_tokens."""

import re
import reprlib
from bisect import bisect_right
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.errors import DataError
from ckptds.files import skipping
from ckptds.files.indexed import IndexedFiles
from ckptds.files.megatron import MegatronIndex
from ckptds.files.parsing import Misfit, advised
from ckptds.files.source import FileData
from ckptds.files.token_layouts import TokenLayout, bare_layout, find_layout, has_header, llmc_header_size, token_error
from ckptds.identity.content import evenly
from ckptds.kernel.changes import Accepted, Change, Refusal
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.data import Arguments
from ckptds.kernel.stage import Indices, Role, arg
from ckptds.storage.compression import compression_by_name
from ckptds.storage.paths import base_name, shown
from ckptds.storage.stored import Stored


def _dtype(name: str, value: Any) -> str:
    """By name, with the byte order spelled out if it is big-endian."""
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{name} must be a numpy dtype, but got {reprlib.repr(value)}") from None
    if dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a type of numbers, such as 'uint16', but got {dtype}")
    return str(dtype.str if dtype.byteorder == ">" else dtype.name)


class _Tokens:
    """The tokens of one file: memory-mapped if it is local, and read by ranges if not."""

    def __init__(self, stored: Stored, layout: TokenLayout) -> None:
        self._stored, self._layout = stored, layout
        self.dtype = layout.dtype.newbyteorder("=")
        self.mapped: NDArray[Any] | None = None
        if layout.tokens and (memory := stored.mapped()) is not None:
            self.mapped = np.ndarray(layout.tokens, layout.dtype, memory, layout.start)
            stored.close()

    def between(self, start: int, end: int) -> NDArray[Any]:
        if self.mapped is not None:
            return np.array(self.mapped[start:end], self.dtype)
        size = self.dtype.itemsize
        data = self._stored.read(self._layout.start + start * size, (end - start) * size)
        return np.frombuffer(data, self._layout.dtype).astype(self.dtype)


class _Rows(_Tokens):
    def __init__(self, stored: Stored, layout: TokenLayout, length: int) -> None:
        super().__init__(stored, layout)
        self._length, self._count = length, layout.tokens // length
        mapped = self.mapped if self._count else None
        self._rows = None if mapped is None else mapped[: self._count * length].reshape(-1, length)

    def __len__(self) -> int:
        return self._count

    def read(self, index: int) -> NDArray[Any]:
        return self.between(index * self._length, (index + 1) * self._length)

    def take(self, indices: Indices) -> NDArray[Any]:
        if self._rows is not None:
            return self._rows[indices].astype(self.dtype, copy=False)
        return np.stack([self.read(index) for index in indices.tolist()])


class _Documents(_Tokens):
    def __init__(self, stored: Stored, layout: TokenLayout, index: MegatronIndex) -> None:
        super().__init__(stored, layout)
        self._index, self._total = index, index.tokens or 0
        self._count = index.documents
        if layout.tokens < self._total:  # A truncated file, of which the whole documents count.
            self._count = bisect_right(range(self._count), layout.tokens, key=lambda number: self._span(number)[1])

    def __len__(self) -> int:
        return self._count

    def _span(self, number: int) -> tuple[int, int]:
        return self._index.span(number, self._total)

    def read(self, index: int) -> NDArray[Any]:
        try:
            return self.between(*self._span(index))
        except DataError as error:  # The length is fixed by now, so skipping is no way out.
            raise advised(Misfit(*error.args)) from None


class _TokenData(FileData):
    def identify(self, stage: "ReadTokens") -> Arguments:
        return super().identify(stage) | ({"elements": stage.count_elements()} if stage.length is None else {})


class ReadTokens(IndexedFiles):
    length: int | None = arg(checks.optional(checks.positive))
    """None is for Megatron's documents."""
    dtype: str | None = arg(checks.optional(_dtype))
    offset: int | None = arg(checks.optional(checks.natural), default=None)
    on_error: str = arg(skipping.on_error, Role.RUNNING, default="raise")

    op = "read_tokens"
    data = _TokenData()
    grows_at_the_end = True

    def validate(self) -> None:
        if self.offset is not None and (self.dtype is None or self.length is None):
            raise ValueError("offset is for bare tokens after a header of another kind, so pass length and dtype too.")
        for path in self.paths:
            if compression_by_name(path) or base_name(path).lower().endswith(".npz"):
                raise ValueError(f"{shown(path)} is compressed, which rules out random access. Unpack it.")

    def arguments(self) -> Arguments:
        """A state has an `offset` if the rows begin elsewhere than in 0.1.0, which knew the header of .npy alone."""
        found = super().arguments()
        if self.offset is None and (size := max(map(llmc_header_size, self._heads))):
            return found | {"offset": size}
        if self.offset == 0 and not any(head.startswith(np.lib.format.MAGIC_PREFIX) for head in self._heads):
            del found["offset"]
        return found

    @lazy
    def _heads(self) -> list[bytes]:
        """The first bytes of a few files, since any one of them may be damaged."""

        def head(number: int) -> bytes:
            with suppress(FileNotFoundError), self.paths.open(number) as stored:  # Reading says that it is missing.
                return stored.head[:8]
            return b""

        return self.paths.each(head, evenly(len(self.paths), 3))

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        if change.name == "offset" and change.old is None:
            return Refusal("Pass offset=0 for the rows of the saved run, or for .npy files leave it out")
        return super().accept(change)

    def check_first_file(self) -> None:
        """Find a missing argument when the dataset is built, and not at its first element."""
        if self.length is None or (self.dtype is None and not base_name(self.paths[0]).lower().endswith(".npy")):
            self.paths.each(self.open_file, [0])

    def open_file(self, number: int) -> _Rows | _Documents | tuple[()]:
        path = self.paths[number]
        try:
            file, fault = self._open(number)
        except DataError as error:
            self._skip_or_raise(path, error)
            return ()
        if fault:
            self._skip_or_raise(path, fault)
        first_path, first_dtype = vars(self).setdefault("_first", (path, file.dtype))
        if file.dtype != first_dtype:
            raise DataError(
                f"read_tokens: {shown(path)} holds {file.dtype}, but {shown(first_path)} holds {first_dtype}. "
                "Read them as two datasets, and convert one in a map."
            )
        return file

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        chunk = super().fetch(ctx, indices)
        if self.length and not self.paths.remote:  # Rows that wait for a network are fetched ahead, beyond one batch.
            chunk.columns = partial(self._batch, ctx, indices)
        return chunk

    @cached_property
    def _skipped(self) -> set[str]:
        return set()

    def _skip_or_raise(self, path: str, error: DataError) -> None:
        """Lengths are the stage's and not an iterator's, and so is the count of what they leave out."""
        if self.on_error != "skip" or isinstance(error, Misfit):
            raise advised(error) from None
        if path not in self._skipped:
            self._skipped.add(path)
            skipping.log_damaged_file(len(self._skipped), error)

    def _open(self, number: int) -> tuple[_Rows | _Documents, DataError | None]:
        stored, index = self.paths.open(number), None
        if self.offset is not None and self.dtype:
            layout = bare_layout(stored, self.dtype, self.offset)
        else:
            index = None if has_header(stored) else self._index_of(number, stored)
            if self.length is None and index is None:
                problem = "it has no Megatron .idx file beside it, to say where its documents end. Pass a length."
                raise token_error(stored, problem, Misfit)
            layout = find_layout(stored, self.dtype, index)
        if self.length is None and index:
            return _Documents(stored, layout, index), layout.fault
        return _Rows(stored, layout, self.length or 1), layout.fault

    def _index_of(self, number: int, stored: Stored) -> MegatronIndex | None:
        """Where an index is only a check, a remote list is taken to have none if its first file has none."""
        if self.length and self.dtype and stored.remote and not self._first_has_index:
            return None
        return self._find_index(self.paths[number])

    @cached_property
    def _first_has_index(self) -> bool:
        with suppress(OSError):  # A signed address, say, is good for its own file alone.
            return self._find_index(self.paths[0]) is not None
        return False

    def _find_index(self, path: str) -> MegatronIndex | None:
        beside, found = re.subn(r"\.bin(?=$|\?|::)", ".idx", path, count=1)
        with suppress(FileNotFoundError, PermissionError):  # Some stores deny access to a name that they lack.
            return MegatronIndex.of(self.paths.over([beside]).open(0)) if found else None
        return None

    def _batch(self, ctx: Context, indices: Indices) -> NDArray[Any]:
        numbers, rows = self.route(indices)
        parts = [self.file(ctx, number).take(rows[numbers == number]) for number in np.unique(numbers).tolist()]
        batch: NDArray[Any] = parts[0]
        if len(parts) > 1:
            batch = np.empty((len(indices), batch.shape[1]), batch.dtype)
            batch[np.argsort(numbers, kind="stable")] = np.concatenate(parts)
        return batch
