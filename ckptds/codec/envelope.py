"""The wrapper that marks every blob with its kind, its format version and a checksum.

A blob is the msgpack map `{"ckptds": kind, "version": n, "body": ..., "checksum": 8 bytes}`, in that order. The
checksum is XXH3-64 of all bytes before its own key. Every format version keeps this wrapper, which is how a newer
blob is told from one whose version byte was damaged.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Protocol, TypeVar

import msgpack
from xxhash import xxh3_64, xxh3_64_digest

from ckptds.codec.spans import BytesLike as BytesLike
from ckptds.codec.spans import FileSpan, Span, as_view, blocks
from ckptds.errors import CorruptBlobError

# The format version in which each kind is written. Every earlier one, from 1 on, is read too.
VERSIONS = {"value": 1, "tensor": 1, "state": 2, "dataset": 2, "checkpoint": 2, "records": 2, "index": 2}

# For each kind: what users call it, and what opens it.
KINDS = {
    "value": ("an encoded value", "ckptds.codec.decode"),
    "tensor": ("a tensor", "ckptds.parse_tensor"),
    "state": ("an iterator state", "DatasetIterator.restore_state"),
    "dataset": ("a wrapped dataset", "ckptds.unwrap_dataset"),
    "checkpoint": ("a checkpoint file", "CheckpointStore.restore"),
    "records": ("a saved dataset or a cache file", "Dataset.load"),
    "index": ("an index of records", "a reader's index="),
}

MAGIC = b"\x84\xa6ckptds"
_HEADS = {kind: MAGIC + b"".join(map(msgpack.packb, (kind, "version", VERSIONS[kind], "body"))) for kind in KINDS}
_ANY_HEAD = re.compile(MAGIC + rb"[\xa1-\xbf]([a-z_]{1,31})\xa7version([\x00-\x7f])\xa4body")
LONGEST_HEAD = 64
_CHECKSUM_KEY = b"\xa8checksum\xc4\x08"
_TAIL_SIZE = len(_CHECKSUM_KEY) + 8

_SpanT = TypeVar("_SpanT", memoryview, FileSpan)


class UnsupportedBlobError(CorruptBlobError):
    """The blob is whole, but reading it takes a newer ckptds, another package or another platform."""


class Piece(Protocol):
    """Part of a body that is laid out as bytes only when it is needed."""

    def view(self) -> memoryview: ...


def seal(kind: str, body: bytes) -> bytes:
    """Return the blob of this kind around `body`, which is one packed msgpack value."""
    content = _HEADS[kind] + body
    return b"".join((content, _CHECKSUM_KEY, xxh3_64_digest(content)))


def seal_pieces(kind: str, pieces: Sequence[bytes | Piece]) -> bytes:
    """As `seal`, for a body in pieces."""
    if len(pieces) == 1 and isinstance(pieces[0], bytes):
        return seal(kind, pieces[0])
    parts: list[bytes | memoryview] = []
    write_sealed(parts.append, kind, pieces)
    return b"".join(parts)


def write_sealed(write: Callable[[bytes | memoryview], object], kind: str, pieces: Iterable[bytes | Piece]) -> None:
    """As `seal_pieces`, but pass the blob to `write` a piece at a time."""
    checksum = xxh3_64()
    for piece in chain([_HEADS[kind]], pieces):
        data = piece if isinstance(piece, bytes) else piece.view()
        checksum.update(data)
        write(data)
        del data  # It may be a copy, which should be gone before the next is made.
    write(_CHECKSUM_KEY + checksum.digest())


def unseal(blob: BytesLike, kind: str, *other_kinds: str) -> memoryview:
    """Return the verified body of a blob of one of the given kinds."""
    view = as_view(blob)
    head = _HEADS[kind]
    if view[: len(head)] == head and view[-_TAIL_SIZE:] == _CHECKSUM_KEY + xxh3_64_digest(view[:-_TAIL_SIZE]):
        return view[len(head) : -_TAIL_SIZE]
    return unseal_span(view, kind, *other_kinds)


def unseal_span(span: _SpanT, kind: str, *other_kinds: str) -> _SpanT:
    """As `unseal`, also for a blob that stays in its file."""
    found = _verify(span)
    if found != kind and found not in other_kinds:
        what, opener = KINDS[found]
        raise CorruptBlobError(f"expected {KINDS[kind][0]}, but this is {what}. Open it with {opener}.")
    return span[len(_HEADS[found]) : -_TAIL_SIZE]


def kind_of(blob: BytesLike) -> str:
    """Return the kind of a blob, after verifying it."""
    return _verify(as_view(blob))


def version_of(blob: "BytesLike | FileSpan") -> int:
    """Return the format version of a blob that has been verified."""
    return _head(blob if isinstance(blob, FileSpan) else as_view(blob))[2][0]


def starts_as(data: bytes, kind: str) -> bool:
    """Whether these bytes claim to be a blob of this kind. Nothing is verified."""
    head = _ANY_HEAD.match(data)
    return head is not None and head[1] == kind.encode()


def may_be_newer(start: bytes) -> bool:
    """Whether a blob that starts so claims a kind or a format version that is unknown here."""
    head = _ANY_HEAD.match(start)
    return head is not None and head[2][0] > VERSIONS.get(head[1].decode(), -1)


def _head(span: Span) -> re.Match[bytes]:
    start = span[:LONGEST_HEAD].tobytes()
    head = _ANY_HEAD.match(start)
    if head is None:
        if not start:
            raise CorruptBlobError("the blob is empty.")
        raise CorruptBlobError(f"this is not a ckptds blob, or its start is damaged: it begins with {start[:16]!r}.")
    return head


def _verify(span: Span) -> str:
    head = _head(span)
    kind, version = head[1].decode(), head[2][0]
    newest = VERSIONS.get(kind, max(VERSIONS.values()))
    if kind in ("records", "index"):  # These files only begin with a blob, whose body is nil.
        span = span[: head.end() + 1 + _TAIL_SIZE]
    upgrade = f"has format version {version}, and this ckptds reads up to {newest}"
    if span[-_TAIL_SIZE:].tobytes() != _CHECKSUM_KEY + _checksum(span[:-_TAIL_SIZE]):
        doubt = f" It also says that it {upgrade}; if that is right, upgrade ckptds." * (version > newest)
        raise CorruptBlobError(
            f"the blob is damaged or cut short: its checksum does not match its {len(span)} bytes. "
            f"Use another copy.{doubt}"
        )
    if version > newest:
        raise UnsupportedBlobError(f"the blob {upgrade}. To read it, upgrade ckptds.")
    if kind not in KINDS:
        raise UnsupportedBlobError(f"the blob is of kind {kind!r}, which is unknown here. To read it, upgrade ckptds.")
    if not version or not head[0].startswith(MAGIC + msgpack.packb(kind)):
        raise CorruptBlobError("the blob's kind or format version is malformed.")
    return kind


def _checksum(span: Span) -> bytes:
    checksum = xxh3_64()
    for block in blocks(span):
        checksum.update(block)
    return checksum.digest()
