"""read_tokens."""

import io
import mmap
import reprlib
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptds.core import checks
from ckptds.core.context import Context
from ckptds.core.stage import Indices, arg
from ckptds.files.errors import DataError
from ckptds.files.indexed import IndexedFiles
from ckptds.files.paths import base_name, shown
from ckptds.files.storage import Local, Stored, open_stored

_COMPRESSED = (".gz", ".zst", ".npz")


def _dtype(name: str, value: Any) -> str:
    """By name, with the byte order spelled out if it is big-endian."""
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{name} must be a numpy dtype, but got {reprlib.repr(value)}") from None
    if dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a type of numbers, such as 'uint16', but got {dtype}")
    return str(dtype.str if dtype.byteorder == ">" else dtype.name)


def _is_npy(path: str) -> bool:
    return base_name(path).lower().endswith(".npy")


class _TokenFile:
    """The whole rows of one file: memory-mapped if it is local, and read by ranges if not."""

    def __init__(self, stored: Stored, length: int, wanted: str | None) -> None:
        self._stored, self._length = stored, length
        self._start, self._stored_dtype, count = self._measure(wanted)
        self.dtype = self._stored_dtype.newbyteorder("=")
        self._count = count // length
        self._rows: NDArray[Any] | None = None
        if isinstance(stored, Local):
            if self._count:
                memory = mmap.mmap(stored.descriptor, stored.size, access=mmap.ACCESS_READ)
                self._rows = np.ndarray((self._count, length), self._stored_dtype, memory, self._start)
            stored.close()
        else:
            self._stream, self._lock = stored.buffered(), threading.Lock()

    def _error(self, problem: str) -> DataError:
        return DataError(f"read_tokens: {self._stored.where}: {problem}")

    def _measure(self, wanted: str | None) -> tuple[int, np.dtype[Any], int]:
        """Where the tokens start, their dtype, and how many there are."""
        size = self._stored.size
        if wanted and not self._stored.head.startswith(np.lib.format.MAGIC_PREFIX) and not _is_npy(self._stored.path):
            dtype = np.dtype(wanted)
            if size % dtype.itemsize:
                raise self._error(f"{size} bytes are no whole number of {dtype}. It is truncated, or of another dtype.")
            return 0, dtype, size // dtype.itemsize
        start, shape, dtype = self._read_npy_header()
        if len(shape) != 1 or dtype.kind not in "iuf":
            raise self._error(f"it holds {dtype} of shape {shape}, not a flat array of numbers. Save it with ravel().")
        if wanted and np.dtype(wanted).name != dtype.name:
            raise self._error(f"it holds {dtype.name}, not {wanted}. Leave dtype out, and convert the rows in a map.")
        if (expected := start + shape[0] * dtype.itemsize) != size:
            cause = "is truncated" if size < expected else "has other data after the array"
            raise self._error(f"its header calls for {expected} bytes, but it has {size}. It {cause}.")
        return start, dtype, shape[0]

    def _read_npy_header(self) -> tuple[int, tuple[int, ...], np.dtype[Any]]:
        npy: Any = np.lib.format
        head = io.BytesIO(self._stored.head)
        try:
            read = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read(head)
        except Exception as error:  # numpy reads the header as Python source, which can fail in many ways.
            raise self._error(
                f"it has no valid .npy header ({error}). If it holds bare tokens, name it .bin and pass dtype."
            ) from None
        return head.tell(), shape, dtype

    def __len__(self) -> int:
        return self._count

    def read(self, index: int) -> NDArray[Any]:
        if self._rows is not None:
            return np.array(self._rows[index], self.dtype)
        size = self._length * self.dtype.itemsize
        with self._lock:
            self._stream.seek(self._start + index * size)
            return np.frombuffer(self._stream.read(size), self._stored_dtype).astype(self.dtype)

    def take(self, indices: Indices) -> NDArray[Any]:
        if self._rows is not None:
            return self._rows[indices].astype(self.dtype, copy=False)
        return np.stack([self.read(index) for index in indices.tolist()])


class ReadTokens(IndexedFiles):
    length: int = arg(checks.positive)
    dtype: str | None = arg(checks.optional(_dtype))

    op = "read_tokens"

    def validate(self) -> None:
        for path in self.paths:
            if base_name(path).lower().endswith(_COMPRESSED):
                raise ValueError(f"{shown(path)} is compressed, which rules out random access. Unpack it.")
            if self.dtype is None and not _is_npy(path):
                raise ValueError(f"{shown(path)} does not say what type its tokens have. Pass dtype, such as 'uint16'.")

    def open_file(self, path: str) -> _TokenFile:
        file = _TokenFile(open_stored(path), self.length, self.dtype)
        first_path, first_dtype = vars(self).setdefault("_first", (path, file.dtype))
        if file.dtype != first_dtype:
            raise DataError(
                f"read_tokens: {shown(path)} holds {file.dtype}, but {shown(first_path)} holds {first_dtype}. "
                "Read them as two datasets, and convert one in a map."
            )
        return file

    @property
    def gathers(self) -> bool:
        return True

    def gather(self, ctx: Context, indices: Indices) -> NDArray[Any]:
        numbers, rows = self.route(indices)
        parts = [self.file(ctx, number).take(rows[numbers == number]) for number in np.unique(numbers).tolist()]
        batch: NDArray[Any] = parts[0]
        if len(parts) > 1:
            batch = np.empty((len(indices), self.length), batch.dtype)
            batch[np.argsort(numbers, kind="stable")] = np.concatenate(parts)
        return batch
