"""What a `DataLoader`'s state holds besides the epoch and the position. The fields are part of the format."""

from typing import Any, NamedTuple

from ckptds.errors import CorruptBlobError, MismatchError
from ckptds.integrations.torch.dataloader.memory import Values
from ckptds.state.blob import State

KEY = "DataLoader"
SETTABLE = frozenset({"len(dataset)", "batch_size", "drop_last"})
"""The arguments that a program may change from epoch to epoch."""


class Record(NamedTuple):
    """It is stored as the `identity` of the pipeline's only stage."""

    seed: int
    arguments: dict[str, Any]
    """Those that shape the stream, which a restore compares."""
    rank: int
    world: int
    looks: int
    """How many passes were left after one batch. They have orders of their own, but `epoch` leaves them out."""
    early_looks: int
    """How many of those came before any other pass. A program makes them again whenever it starts."""
    origin: str
    before: Values
    """The sampler's memory when the epoch began."""
    since: Values = {}
    """What the program has changed in the sampler after that."""
    blocks: int = 0
    """How much of the order has been drawn: 0 if the epoch has not begun."""
    digest: str = ""
    """Of that much of the order, or of an `IterableDataset`'s first batch."""
    cut: tuple[Any, ...] = ()
    witness: tuple[Any, ...] = ()
    """An early task of the run, and the digest of its batch."""
    recent: tuple[Any, ...] = ()
    """The same for the first batch of this epoch. Between epochs it is the last one's, if `altered`."""
    altered: bool = False
    """The program has changed its dataset between passes."""
    as_made: dict[str, Any] = {}
    """The first values of those `arguments` that the program has changed since it made the loader."""
    far_origin: str = ""

    def looks_at_each_start(self) -> int:
        """How many looks to expect of the program before it goes on with training."""
        trains_on_them = self.early_looks > _MOST_EARLY_LOOKS
        looks_in_each_epoch = self.looks > self.early_looks
        return 0 if trains_on_them or (looks_in_each_epoch and not self.blocks) else self.early_looks


_MOST_EARLY_LOOKS = 4
_TYPES = [int, dict, int, int, int, int, str, dict, dict, int, str, tuple, tuple, tuple, bool, dict, str]
_CUT = [int, bool, int, bool, int, int]


def record_of(state: State) -> Record:
    identity = state.scope.node.arguments.get("identity")
    if not isinstance(identity, dict) or list(identity) != [KEY]:
        raise MismatchError(
            f"cannot restore: the state is that of the pipeline {state.scope.node}, not of a DataLoader. "
            "Restore it into a ckptds.Loader of that pipeline."
        )
    try:
        record = Record(**identity[KEY])
    except TypeError:
        record = None
    if record is None or not _is_sound(record, state.position):
        raise CorruptBlobError("cannot restore: the DataLoader's state is malformed.")
    return record


def _is_sound(record: Record, position: int) -> bool:
    if list(map(type, record)) != _TYPES or (position and not record.blocks):
        return False
    values = [*record.before.items(), *record.since.items()]
    if not all(type(path) is str and type(packed) is bytes for path, packed in values):
        return False
    if not record.as_made.keys() <= SETTABLE & record.arguments.keys() or not {int, bool, type(None)}.issuperset(
        map(type, record.as_made.values())
    ):
        return False
    for witness in (record.witness, record.recent):
        if witness and (len(witness) != 5 or list(map(type, witness[:3])) != [int] * 3):
            return False
    if not record.cut:
        return True
    if list(map(type, record.cut)) != _CUT:
        return False
    size, _, world, _, first, offset = record.cut
    return bool(size > 0 and world > 0 and offset >= 0 and 0 <= first <= position)
