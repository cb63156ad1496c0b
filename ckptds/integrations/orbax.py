"""Saving and restoring an iterator or a `Loader` with Orbax, as one item of a checkpoint beside the model."""

import asyncio
import dataclasses
import re
from typing import Any

from ckptds.common.extras import require_extra
from ckptds.errors import CorruptBlobError
from ckptds.iterator import DatasetIterator
from ckptds.loader import Loader
from ckptds.state.merging import merge_states

ocp: Any = require_extra("orbax.checkpoint", "orbax", "ckptds.integrations.orbax")
jax: Any = require_extra("jax", "orbax", "ckptds.integrations.orbax")

__all__ = ["IteratorHandler", "IteratorRestore", "IteratorSave"]

_FILE_NAME = re.compile(r"state-[0-9]+-of-([0-9]+)\.msgpack")


def _file_name(process: int, processes: int) -> str:
    return f"state-{process}-of-{processes}.msgpack"


class IteratorHandler(ocp.AsyncCheckpointHandler):  # type: ignore[misc]
    """Each process writes its own state. On another number of processes, a restore merges them.

    A `CheckpointManager` finds this handler from the arguments, so only a bare `Checkpointer` needs it by name.
    """

    async def async_save(self, directory: Any, args: "IteratorSave") -> list[Any]:
        # Orbax runs this much before its `save` returns. Only the writing goes on while training does.
        writing = asyncio.to_thread(_own_file(directory).write_bytes, _own_state(args.item))
        return [ocp.future.CommitFutureAwaitingContractedSignals(writing, name="ckptds_save")]

    def save(self, directory: Any, args: "IteratorSave") -> None:
        _own_file(directory).write_bytes(_own_state(args.item))

    def restore(self, directory: Any, args: "IteratorRestore | None" = None) -> Any:
        counts = {int(match[1]) for path in directory.iterdir() if (match := _FILE_NAME.fullmatch(path.name))}
        if len(counts) != 1:
            raise CorruptBlobError(f"cannot restore: {directory} does not hold what one IteratorSave writes.")
        [count] = counts
        if count == jax.process_count():
            blob = _own_file(directory).read_bytes()
        else:
            blob = merge_states((directory / _file_name(process, count)).read_bytes() for process in range(count))
        if args is None or args.item is None:
            return blob
        options = {"adapt": args.adapt, "verify": args.verify}
        args.item.restore_state(blob, **{name: value for name, value in options.items() if value is not None})
        return args.item


def _own_file(directory: Any) -> Any:
    return directory / _file_name(jax.process_index(), jax.process_count())


def _own_state(item: DatasetIterator | Loader) -> bytes:
    """Every process writes, so a loader has no need to gather."""
    return item._own_state() if isinstance(item, Loader) and jax.process_count() > 1 else item.save_state()


def _check(arguments: str, item: object) -> None:
    if not isinstance(item, DatasetIterator | Loader):
        raise TypeError(
            f"{arguments} takes a DatasetIterator or a Loader, not a {type(item).__name__}. "
            "For a dataset, pass the iterator that the loop reads: it = iter(dataset)."
        )


@ocp.args.register_with_handler(IteratorHandler, for_save=True)
@dataclasses.dataclass
class IteratorSave(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Saves the position that `item`, an iterator or a loader, has when `save` is called, not when files are written.

    For example:

        manager.save(step, args=ocp.args.Composite(data=IteratorSave(batches)))
    """

    item: DatasetIterator | Loader

    def __post_init__(self) -> None:
        _check("IteratorSave", self.item)


@ocp.args.register_with_handler(IteratorHandler, for_restore=True)
@dataclasses.dataclass
class IteratorRestore(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Moves an iterator or a loader to the saved position.

    Args:
        item: The iterator or the loader. Without one, the restore gives the blob.
        adapt: Accept a deliberate change to the pipeline, as in `restore_state`.
        verify: Check that the functions still give the same first rows, as in `restore_state`.

    For example:

        manager.restore(step, args=ocp.args.Composite(data=IteratorRestore(batches)))
    """

    item: DatasetIterator | Loader | None = None
    adapt: bool | None = None
    verify: bool | None = None

    def __post_init__(self) -> None:
        if self.item is not None:
            _check("IteratorRestore", self.item)
