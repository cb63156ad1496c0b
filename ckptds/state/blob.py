"""A state as bytes."""

from typing import Any, NamedTuple

from ckptds.codec.envelope import BytesLike, seal, unseal
from ckptds.errors import CorruptBlobError, NotSerializableError
from ckptds.kernel.description import Scope
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.snapshot import RecentMarks, SnapshotWriter
from ckptds.kernel.witness import Witness
from ckptds.restoring.reading import SnapshotReader, is_count, unpack


class State(NamedTuple):
    scope: Scope
    epoch: int
    position: int
    snapshot: Snapshot
    dataset: bytes | None = None
    """In a standalone state: the pipeline, as `pack_pipeline` gives it."""
    witness: Witness | None = None


def write_state(state: State, recent: RecentMarks | None = None) -> bytes:
    scope, epoch, position, snapshot, dataset, witness = state
    if dataset is not None and len(dataset) >= 2**32:
        raise NotSerializableError(
            "a standalone state holds less than 4 GiB of data. Use wrap_dataset and a plain state."
        )
    writer = SnapshotWriter(recent)
    writer.scopes[scope.packed] = 0
    body = epoch, position, writer.pack(snapshot), list(writer.scopes), dataset
    return seal("state", writer.pack((*body, tuple(witness)) if witness else body))


def read_state(blob: BytesLike) -> State:
    match unpack(unseal(blob, "state")):
        case (epoch, position, bytes(snapshot), tuple(listed), bytes() | None as dataset, *rest) if (
            is_count(epoch) and is_count(position) and set(map(type, listed)) == {bytes}
        ):
            scopes = [Scope(packed) for packed in listed]
            root = SnapshotReader(scopes).read(scopes[0].node, unpack(snapshot))
            if root is not None or not position:
                return State(scopes[0], epoch, position, root, dataset, _witness(rest))
    raise CorruptBlobError("the state is malformed.")


def _witness(rest: list[Any]) -> Witness | None:
    match rest:
        case []:
            return None
        case [(epoch, stage, count, tuple(digests))] if all(map(is_count, (epoch, stage, count))) and count and digests:
            pairs = all(type(each) is tuple and tuple(map(type, each)) == (int, bytes) for each in digests)
            if pairs:
                return Witness(epoch, stage, count, digests)
    raise CorruptBlobError("the state's witness is malformed.")
