"""A folder of checkpoint files, each the states of a run's data, model and all else at one step."""

import contextlib
import os
import re
import warnings
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, Unpack

from ckptds.codec.envelope import LONGEST_HEAD, UnsupportedBlobError, may_be_newer, unseal_span, write_sealed
from ckptds.codec.spans import whole_file
from ckptds.codec.streaming import Stream
from ckptds.codec.values import unpack_value
from ckptds.common import checks
from ckptds.errors import CheckpointError, CheckpointWarning, CorruptBlobError, MismatchError
from ckptds.state.objects import check_names, restore_objects, states_of
from ckptds.state.standins import revived, stand_in
from ckptds.storage.access import Access, RequestOptions
from ckptds.storage.folders import Folder, LocalFolder, folder_at
from ckptds.storage.urls import path_text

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
    name: str


class Content(NamedTuple):
    """A checkpoint file as it is stored. `state` is one iterator's blob, or an entry for each named object."""

    step: int
    state: bytes | dict[str, dict[str, Any]]
    extra: Any


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """What `CheckpointStore.restore` loaded. `checkpoint[name]` is the restored object of that name.

    Attributes:
        step: As given to `save`.
        extra: As given to `save`.
        path: The file: a `Path`, or in a bucket its URL.
        objects: The restored objects by name. Values that cannot change in place, such as JAX pytrees, are new.
    """

    step: int
    extra: Any = field(repr=False)
    path: Any
    objects: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __getitem__(self, name: str) -> Any:
        return self.objects[name]


class CheckpointStore:
    """Saves a run's data position, model and all else together, so that they always belong to the same step.

    A save is one atomic, durable file: a kill or a full disk at any instant leaves the earlier ones as they were.
    Other files in the folder are left alone. Each run, and each rank that saves, needs a folder of its own.

    Args:
        directory: A local or mounted folder, or a URL such as `s3://bucket/run`. The first save makes the folder.
        keep: How many whole checkpoints to keep, or `None` for all.
        **options: For a URL, `storage_options` and `retries`, as for the readers.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     store = ckptds.CheckpointStore(folder)
    ...     run = {"data": iter(Dataset.range(5)), "random": ckptds.GlobalRandom()}
    ...     first = next(run["data"])
    ...     path = store.save(1, run)
    ...     rest = list(run["data"])
    ...     store.restore(run).step, list(run["data"])
    (1, [1, 2, 3, 4])
    """

    def __init__(
        self, directory: str | os.PathLike[str], keep: int | None = 3, **options: Unpack[RequestOptions]
    ) -> None:
        if unknown := options.keys() - RequestOptions.__annotations__.keys():
            raise TypeError(f"CheckpointStore has no argument named {min(unknown)!r}")
        self._folder = folder_at(path_text("directory", os.fspath(directory) or "."), Access(**options))
        self.directory: Any = self._folder.location
        self.keep = None if keep is None else checks.positive("keep", keep)
        # The files that were whole when we wrote or read them, and how they looked then.
        self._whole: dict[str, tuple[Any, ...]] = {}

    def __repr__(self) -> str:
        return f"CheckpointStore({str(self.directory)!r}, keep={self.keep})"

    def save(
        self, step: int, iterator: _Resumable | Mapping[str, Any], extra: object = None, *, write: bool = True
    ) -> Any:
        """Write a checkpoint, delete those no longer kept, and return the new file's `Path` or URL.

        The new checkpoint is the newest, whatever its step. It replaces an earlier one of the same step, and a step
        lower than the last one saved gives a `CheckpointWarning`. Arrays and tensors are written from where they lie,
        so no other thread may change them meanwhile.

        Args:
            step: The run's own count, 0 or more.
            iterator: A dict of objects by name: iterators, loaders, models, optimizers, `GlobalRandom()` and all else
                with state methods, and values such as JAX pytrees. Or one `DatasetIterator` or `Loader`.
            extra: Anything that `ckptds.codec.encode` takes, with torch tensors and JAX arrays too.
            write: With `False`, take the states but write nothing, and return `None`. Where a loader gathers its
                state from all ranks, each rank calls `save(..., write=rank == 0)`.

        Raises:
            NotSerializableError: Something cannot be stored. The folder is not touched.

        >>> path = ckptds.CheckpointStore("run").save(100, {"data": iter(Dataset.range(5))}, extra={"loss": 0.5})
        >>> path.exists()
        True
        """
        step = checks.integer(0, _LARGEST_STEP)("step", step)
        _check_objects(iterator)
        states = {"objects": states_of(iterator)} if isinstance(iterator, Mapping) else {"state": iterator.save_state()}
        if not checks.flag("write", write):
            return None
        pieces = Stream({"step": step, **states, "extra": extra}, stand_in, "checkpoint")
        earlier = _list_files(self._folder)
        name = f"checkpoint-{earlier[0].number + 1 if earlier else 1:08d}-step-{step}.ckpt"
        self._folder.write(name, lambda write: write_sealed(write, "checkpoint", pieces))
        with contextlib.suppress(OSError):  # The save itself succeeded, so the run should go on.
            self._whole[name] = self._folder.signature(name)
        rolled_back = bool(earlier) and earlier[0].step > step and self._is_whole(earlier[0].name)
        self._prune(earlier, step)
        if rolled_back:
            warnings.warn(
                f"saved step {step} after step {earlier[0].step} in {self.directory}. A restore now gives step {step}, "
                "and the higher steps will be deleted as saves go on. If this is a new run, give it its own folder.",
                CheckpointWarning,
                stacklevel=2,
            )
        return self._folder.path(name)

    def restore(
        self, iterator: _Resumable | Mapping[str, Any], *, adapt: bool = False, verify: bool = True
    ) -> Checkpoint | None:
        """Load the newest whole checkpoint and return it, or return `None` if there is none yet.

        A damaged file is passed over with a `CheckpointWarning`. Nothing else is: going back would lose work that
        is still there. If a name is missing or extra, or the data refuses its state, nothing has changed.

        Args:
            iterator: As for `save`. A value that cannot change in place, such as a JAX pytree, is a template. The
                restored one takes its place in the dict, and is also `checkpoint[name]`. `None` fits any name.
            adapt: As for `DatasetIterator.restore_state`.
            verify: As for `DatasetIterator.restore_state`.

        Raises:
            CorruptBlobError: Every file is damaged, or the newest whole one is from a newer format.
            MismatchError: The checkpoint has other names, or belongs to another pipeline.
            OSError: The folder or a file cannot be read.

        >>> store, run = ckptds.CheckpointStore("run"), {"data": iter(Dataset.range(5))}
        >>> store.restore(run) is None
        True
        >>> path = store.save(100, run, extra={"loss": 0.5})
        >>> store.restore(run).extra
        {'loss': 0.5}
        """
        _check_objects(iterator)
        options = {"adapt": True} if adapt else {}
        options |= {} if checks.flag("verify", verify) else {"verify": False}
        if (newest := self._newest()) is None:
            return None
        path, (step, state, extra) = newest
        try:
            extra = revived(extra)
            return Checkpoint(step, extra, path, _hand_out(iterator, state, options))
        except CheckpointError as error:
            error.add_note(f"The checkpoint is {path}.")
            raise

    def _newest(self) -> tuple[Any, Content] | None:
        damage: list[str] = []
        files = _list_files(self._folder)
        while files:
            file = files.pop(0)
            path = self._folder.path(file.name)
            try:
                signature = self._folder.signature(file.name)
                with self._folder.open(file.name) as opened:
                    content = read_checkpoint(opened, path)
            except FileNotFoundError:
                damage, files = [], _list_files(self._folder)  # A run that is still saving here may have replaced it.
                if file in files:
                    raise
            except UnsupportedBlobError:
                raise
            except CorruptBlobError as error:
                self._whole.pop(file.name, None)
                damage.append(str(error))
            else:
                self._whole[file.name] = signature
                if damage:
                    message = f"falling back to step {content.step} in {file.name}:\n" + "\n".join(damage)
                    warnings.warn(message, CheckpointWarning, stacklevel=3)
                return path, content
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
                self._delete(file.name)
            elif self.keep is not None and self._is_whole(file.name):
                kept += 1

    def _is_whole(self, name: str) -> bool:
        try:
            self._verify(name)
        except (CorruptBlobError, OSError):
            return False
        return True

    def _verify(self, name: str) -> None:
        signature = self._folder.signature(name)
        if self._whole.get(name) != signature or signature[0] <= _ALWAYS_VERIFIED_SIZE:
            with self._folder.open(name) as file:
                unseal_span(whole_file(file), "checkpoint")
            self._whole[name] = signature

    def _delete(self, name: str) -> None:
        try:
            with contextlib.suppress(FileNotFoundError):
                if may_be_newer(self._folder.head(name, LONGEST_HEAD)):
                    self._verify(name)
        except (UnsupportedBlobError, OSError):
            return  # Not known to be ours to delete.
        except CorruptBlobError:
            pass
        try:
            self._folder.delete(name)
        except OSError as error:  # The save itself succeeded, so the run should go on.
            warnings.warn(f"cannot delete an old checkpoint: {error}", CheckpointWarning, stacklevel=4)
        self._whole.pop(name, None)


def _hand_out(given: Any, state: bytes | dict[str, Any], options: dict[str, bool]) -> dict[str, Any]:
    if isinstance(given, Mapping) and isinstance(state, dict):
        found = restore_objects(given, state, options)
        if isinstance(given, MutableMapping):
            given.update(found)
        return found
    if isinstance(state, dict):
        raise MismatchError(f"cannot restore: the checkpoint has the names {list(state)}. Pass a dict with those.")
    if isinstance(given, Mapping):
        raise MismatchError(
            "cannot restore: the checkpoint has one iterator's state, without a name. Pass that iterator alone this "
            "once, and take the rest from the checkpoint's extra. Later saves may use names."
        )
    given.restore_state(state, **options)
    return {}


def checkpoint_names(folder: Folder) -> list[str]:
    """The checkpoint files in a folder, whole or not, newest first. A missing folder has none."""
    return [file.name for file in _list_files(folder)]


def list_checkpoints(directory: str | os.PathLike[str]) -> list[Path]:
    return [Path(directory, name) for name in checkpoint_names(LocalFolder(Path(directory)))]


def read_checkpoint(file: BinaryIO, path: object) -> Content:
    """The file is never in memory whole. `path` is for messages."""
    try:
        match unpack_value(unseal_span(whole_file(file), "checkpoint")):
            case {"step": int(step), "state": bytes(state), "extra": extra} if step >= 0:
                return Content(step, state, extra)
            case {"step": int(step), "objects": dict(entries), "extra": extra} if step >= 0:
                if all(type(name) is str and _is_entry(entry) for name, entry in entries.items()):
                    return Content(step, entries, extra)
        raise CorruptBlobError("it does not hold a step, a state and an extra.")
    except CorruptBlobError as error:
        raise type(error)(f"cannot read {path}: {error}") from None


def _is_entry(entry: object) -> bool:
    match entry:
        case {"type": str(), "method": str() | None, "state": _}:
            return True
    return False


def _list_files(folder: Folder) -> list[_File]:
    matches = filter(None, map(_FILE_NAME.fullmatch, folder.names()))
    return sorted((_File(int(match[1]), int(match[2]), match[0]) for match in matches), reverse=True)


def _check_objects(given: object) -> None:
    if isinstance(given, Mapping):
        check_names(given)
    elif not (hasattr(given, "save_state") and hasattr(given, "restore_state")):
        raise TypeError(
            f"expected an iterator with save_state and restore_state, or a dict of objects by name, not "
            f"{type(given).__name__}. For a dataset, pass the iterator that the loop reads: it = iter(dataset)."
        )
