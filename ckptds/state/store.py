"""A folder of checkpoint files, each an iterator's state together with whatever else the run needs."""

import contextlib
import os
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ckptds.codec.envelope import UnsupportedBlobError, unseal_span, write_sealed
from ckptds.codec.spans import whole_file
from ckptds.codec.values import pack_pieces, unpack_value
from ckptds.core import checks
from ckptds.core.atomic import AtomicFile
from ckptds.errors import CheckpointError, CheckpointWarning, CorruptBlobError

# The first number counts saves. It, not the step or the clock, says which file is newest, so that a run that was
# rolled back resumes from where it is now.
_FILE_NAME = re.compile(r"checkpoint-([0-9]+)-step-([0-9]+)\.ckpt")
# Pruning reads a larger file again only if it seems to have changed.
_ALWAYS_VERIFIED_SIZE = 4 * 2**20
_LARGEST_STEP = 2**64 - 1


class _Resumable(Protocol):
    def save_state(self) -> bytes: ...

    def restore_state(self, blob: bytes, /, *, adapt: bool = ...) -> object: ...


class _File(NamedTuple):
    number: int
    step: int
    path: Path


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """What `CheckpointStore.restore` loaded: the `step` and `extra` given to `save`, and the file's `path`."""

    step: int
    extra: Any = field(repr=False)
    path: Path


class CheckpointStore:
    """Saves an iterator's position and a model's arrays together, so that they always belong to the same step.

    A save is one atomic, durable file: a kill or a full disk at any instant leaves the earlier ones as they were.
    Other files in the folder are left alone. Each run, and each rank that saves, needs a folder of its own.

    Args:
        directory: A local or mounted folder. The first save makes it.
        keep: How many whole checkpoints to keep, or `None` for all.
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int | None = 3) -> None:
        if "://" in os.fspath(directory):
            raise ValueError(f"directory must be a local or mounted folder, not the URL {directory!r}.")
        self.directory = Path(directory).expanduser().absolute()
        self.keep = None if keep is None else checks.positive("keep", keep)
        # The files that were whole when we wrote or read them, and how they looked then.
        self._whole: dict[Path, tuple[int, ...]] = {}

    def __repr__(self) -> str:
        return f"CheckpointStore({str(self.directory)!r}, keep={self.keep})"

    def save(self, step: int, iterator: _Resumable, extra: object = None) -> Path:
        """Write a checkpoint, delete those no longer kept, and return the new file's path.

        The new checkpoint is the newest, whatever its step. It replaces an earlier one of the same step, and a step
        lower than the last one saved gives a `CheckpointWarning`.

        Args:
            step: The run's own count, 0 or more.
            iterator: A `DatasetIterator` or a `Loader`.
            extra: Anything that `ckptds.codec.encode` takes, such as a dict of weights. Arrays are written from
                where they lie, so no other thread may change them meanwhile.

        Raises:
            NotSerializableError: `extra` cannot be stored. The folder is not touched.
        """
        step = checks.integer(0, _LARGEST_STEP)("step", step)
        _check_resumable(iterator)
        pieces = pack_pieces({"step": step, "state": iterator.save_state(), "extra": extra})
        earlier = _list_files(self.directory)
        path = self.directory / f"checkpoint-{earlier[0].number + 1 if earlier else 1:08d}-step-{step}.ckpt"
        with AtomicFile(path) as file:
            write_sealed(file.write, "checkpoint", pieces)
        self._whole[path] = _signature(path)
        rolled_back = bool(earlier) and earlier[0].step > step and self._is_whole(earlier[0].path)
        self._prune(earlier, step)
        if rolled_back:
            warnings.warn(
                f"saved step {step} after step {earlier[0].step} in {self.directory}. A restore now gives step {step}, "
                "and the higher steps will be deleted as saves go on. If this is a new run, give it its own folder.",
                CheckpointWarning,
                stacklevel=2,
            )
        return path

    def restore(self, iterator: _Resumable, *, adapt: bool = False) -> Checkpoint | None:
        """Move `iterator` to the newest whole checkpoint and return that, or return `None` if there is none yet.

        A damaged file is passed over with a `CheckpointWarning`. Nothing else is: going back would lose work that
        is still there.

        Args:
            iterator: A `DatasetIterator` or a `Loader`.
            adapt: As for `DatasetIterator.restore_state`.

        Raises:
            CorruptBlobError: Every file is damaged, or the newest whole one is from a newer format.
            MismatchError: The checkpoint belongs to another pipeline.
            OSError: The folder or a file cannot be read.
        """
        _check_resumable(iterator)
        damage: list[str] = []
        for path in list_checkpoints(self.directory):
            try:
                signature = _signature(path)
                step, state, extra = read_checkpoint(path)
            except FileNotFoundError:
                if os.path.lexists(path):
                    raise
                return self.restore(iterator, adapt=adapt)  # A run that is still saving here has just replaced it.
            except UnsupportedBlobError:
                raise
            except CorruptBlobError as error:
                self._whole.pop(path, None)
                damage.append(str(error))
                continue
            self._whole[path] = signature
            if damage:
                message = f"falling back to step {step} in {path.name}:\n" + "\n".join(damage)
                warnings.warn(message, CheckpointWarning, stacklevel=2)
            try:
                iterator.restore_state(state, **({"adapt": True} if adapt else {}))
            except CheckpointError as error:
                error.add_note(f"The checkpoint is {path}.")
                raise
            return Checkpoint(step, extra, path)
        if damage:
            raise CorruptBlobError(
                f"cannot restore: every checkpoint in {self.directory} is damaged. "
                "Put back a copy, or delete them to start afresh.\n" + "\n".join(damage)
            )
        return None

    def _prune(self, earlier: list[_File], step: int) -> None:
        """Delete what the new file replaces, and all that is older than the last whole checkpoint to keep."""
        kept = 1
        for file in earlier:
            if file.step == step or kept == self.keep:
                self._delete(file.path)
            elif self.keep is not None and self._is_whole(file.path):
                kept += 1

    def _is_whole(self, path: Path) -> bool:
        try:
            self._verify(path)
        except (CorruptBlobError, OSError):
            return False
        return True

    def _verify(self, path: Path) -> None:
        signature = _signature(path)
        if self._whole.get(path) != signature or path.stat().st_size <= _ALWAYS_VERIFIED_SIZE:
            with path.open("rb") as file:
                unseal_span(whole_file(file), "checkpoint")
            self._whole[path] = signature

    def _delete(self, path: Path) -> None:
        try:
            with contextlib.suppress(FileNotFoundError):
                self._verify(path)
        except (UnsupportedBlobError, OSError):
            return  # Not known to be ours to delete.
        except CorruptBlobError:
            pass
        try:
            path.unlink(missing_ok=True)
        except OSError as error:  # The save itself succeeded, so the run should go on.
            warnings.warn(f"cannot delete an old checkpoint: {error}", CheckpointWarning, stacklevel=4)
        self._whole.pop(path, None)


def list_checkpoints(directory: str | os.PathLike[str]) -> list[Path]:
    """Return the checkpoint files in a folder, whole or not, newest first. A missing folder has none."""
    return [file.path for file in _list_files(Path(directory))]


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[int, bytes, Any]:
    """Return the step, the state blob and the extra in a checkpoint file, which is never held in memory whole."""
    try:
        with open(path, "rb") as file:
            content = unpack_value(unseal_span(whole_file(file), "checkpoint"))
        match content:
            case {"step": int(step), "state": bytes(state), "extra": extra} if step >= 0:
                return step, state, extra
        raise CorruptBlobError("it does not hold a step, a state and an extra.")
    except CorruptBlobError as error:
        raise type(error)(f"cannot read {os.fspath(path)}: {error}") from None


def _list_files(directory: Path) -> list[_File]:
    try:
        names = os.listdir(directory)
    except FileNotFoundError:
        return []
    matches = filter(None, map(_FILE_NAME.fullmatch, names))
    return sorted((_File(int(match[1]), int(match[2]), directory / match[0]) for match in matches), reverse=True)


def _signature(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _check_resumable(iterator: object) -> None:
    if not (hasattr(iterator, "save_state") and hasattr(iterator, "restore_state")):
        raise TypeError(
            f"expected an iterator with save_state and restore_state, not {type(iterator).__name__}. "
            "For a dataset, pass the iterator that the loop reads: it = iter(dataset)."
        )
