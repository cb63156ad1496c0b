"""Stretches of bytes, in memory or in a file, and how to go through a large one without holding a copy of it."""

from collections.abc import Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np

BytesLike: TypeAlias = "bytes | bytearray | memoryview | np.ndarray[Any, Any]"

# Small enough to stay in a core's cache between being read and being hashed or copied.
BLOCK_SIZE = 256 * 1024


class FileSpan:
    """Part of a seekable file, sliced like a `memoryview` and read only by `tobytes`."""

    def __init__(self, file: BinaryIO, offsets: range) -> None:
        self.file, self.offsets = file, offsets

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, part: slice) -> "FileSpan":
        return FileSpan(self.file, self.offsets[part])

    def tobytes(self) -> bytes:
        self.file.seek(self.offsets.start)
        data = self.file.read(len(self))
        while len(data) < len(self) and (more := self.file.read(len(self) - len(data))):
            data += more  # An unbuffered file may give less than it has.
        return data


Span: TypeAlias = "memoryview | FileSpan"


def whole_file(file: BinaryIO) -> FileSpan:
    file.seek(0, 2)
    return FileSpan(file, range(file.tell()))


def as_view(blob: BytesLike) -> memoryview:
    """Return the bytes of any bytes-like object as one flat view, copying only if they are not contiguous."""
    if type(blob) is bytes:
        return memoryview(blob)
    # numpy lends out the memory of anything, even of text or of pointers.
    if isinstance(blob, np.ndarray | np.generic) and blob.dtype.str[:2] not in ("|u", "|i", "|S", "|V"):
        raise TypeError(f"a blob must be bytes-like, such as bytes or a uint8 array, not numpy data of {blob.dtype}")
    try:
        view = memoryview(blob)  # type: ignore[arg-type, unused-ignore]
    except TypeError:
        raise TypeError(
            f"a blob must be bytes-like, such as bytes or a uint8 array, not {type(blob).__name__}"
        ) from None
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def load(span: Span) -> bytes | memoryview:
    return span.tobytes() if isinstance(span, FileSpan) else span


def blocks(span: Span) -> Iterator[bytes | memoryview]:
    """Yield a file's bytes a block at a time. Memory comes whole, since one long copy beats many short ones."""
    if isinstance(span, memoryview):
        yield span
        return
    for start in range(0, len(span), BLOCK_SIZE):
        yield span[start : start + BLOCK_SIZE].tobytes()
