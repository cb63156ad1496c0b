"""A state as bytes."""

from typing import NamedTuple

from ckptds.codec.envelope import BytesLike, seal, unseal
from ckptds.core.description import Scope
from ckptds.core.layout import Snapshot
from ckptds.core.reading import SnapshotReader, is_count, unpack
from ckptds.core.snapshot import SnapshotWriter
from ckptds.errors import CorruptBlobError, NotSerializableError


class State(NamedTuple):
    scope: Scope
    epoch: int
    position: int
    snapshot: Snapshot
    dataset: bytes | None = None
    """In a standalone state: the pipeline, as `pack_pipeline` gives it."""


def write_state(state: State) -> bytes:
    if state.dataset is not None and len(state.dataset) >= 2**32:
        raise NotSerializableError(
            "a standalone state holds less than 4 GiB of data. Use wrap_dataset and a plain state."
        )
    writer = SnapshotWriter()
    writer.scopes[state.scope.packed] = 0
    snapshot = writer.pack(state.snapshot)
    return seal("state", writer.pack((state.epoch, state.position, snapshot, list(writer.scopes), state.dataset)))


def read_state(blob: BytesLike) -> State:
    match unpack(unseal(blob, "state")):
        case (epoch, position, bytes(snapshot), tuple(listed), bytes() | None as dataset) if (
            is_count(epoch) and is_count(position) and set(map(type, listed)) == {bytes}
        ):
            scopes = [Scope(packed) for packed in listed]
            root = SnapshotReader(scopes).read(scopes[0].node, unpack(snapshot))
            if root is not None or not position:
                return State(scopes[0], epoch, position, root, dataset)
    raise CorruptBlobError("the state is malformed.")
