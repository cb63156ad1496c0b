"""`trace`: the records behind an element."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from contextlib import closing, suppress
from typing import Any, NamedTuple

from ckptds.codec.envelope import LONGEST_HEAD, BytesLike, starts_as
from ckptds.codec.spans import whole_file
from ckptds.common import checks
from ckptds.dataset import Dataset
from ckptds.elements.nest import leaves_of
from ckptds.errors import CheckpointWarning, MismatchError
from ckptds.files import origins
from ckptds.files.changes.by_index import OldList
from ckptds.files.sequential import Reader
from ckptds.files.source import FileSource
from ckptds.kernel.context import Restore
from ckptds.kernel.description import Scope
from ckptds.kernel.stage import Stage, stage_of
from ckptds.loader import Loader
from ckptds.plans.old_files.hook import OldFiles
from ckptds.plans.tracing.rules import Trail
from ckptds.plans.tracing.taps import Tracer
from ckptds.restoring.runner import Runner, Stream
from ckptds.state.blob import State, read_state
from ckptds.state.store import read_checkpoint
from ckptds.storage.access import DEFAULT_ACCESS
from ckptds.storage.folders import folder_at
from ckptds.storage.urls import path_text, shown


class Origin(NamedTuple):
    """One record behind an element. Fields that do not apply are None. With no `path` or `index`, it is unknown.

    Attributes:
        source: The mixture's name for the source, or its place in the mixture's list.
        path: The file.
        index: The record's number in the file, or in a source that is no file, from 0.
        row: The row of the batch. It is None after a function that may have moved the rows.
    """

    source: str | int | None
    path: str | None
    index: int | None  # type: ignore[assignment]
    row: int | None


def trace(
    ds: Dataset | Loader,
    position: int,
    blob: BytesLike | str | os.PathLike[str] | None = None,
    *,
    epoch: int | None = None,
    adapt: bool = False,
) -> list[Origin]:
    """The records behind one element, found by running the pipeline up to it. Training pays nothing for this.

    Args:
        ds: The dataset, or the loader, as the run built it.
        position: Which element, counted from 0 in its epoch: the iterator's `position` before it was read.
        blob: A state of the run from that position or before, to start from. A run that has adapted needs one. It may
            also be the path or URL of a file that holds a state, or of one of a `CheckpointStore`'s files.
        epoch: The element's epoch. By default it is the blob's, or else 0.
        adapt: The run took the blob up with `adapt=True`.

    >>> ds = Dataset.sample_from_datasets({"web": Dataset.range(10), "code": Dataset.range(10, 20)}).batch(2)
    >>> list(ds)[3]
    array([ 2, 14])
    >>> ckptds.trace(ds, 3)
    [Origin(source='web', path=None, index=2, row=0), Origin(source='code', path=None, index=4, row=1)]
    """
    stage, steps = _pipeline_of(ds)
    adapt = checks.flag("trace: adapt", adapt)
    if not isinstance(blob, str | os.PathLike):
        return _trace(stage, steps, None if blob is None else read_state(blob), epoch, position, adapt)
    *others, last = _states_in(path_text("trace: blob", os.fspath(blob)))
    if adapt and others:
        raise ValueError(
            "trace: the file holds several states, and with adapt=True more than one may fit. Restore the "
            "checkpoint as the run did, and pass the loader's save_state()."
        )
    for state in others:
        with suppress(MismatchError):  # It is another pipeline's, such as that of validation.
            return _trace(stage, steps, state, epoch, position, adapt)
    return _trace(stage, steps, last, epoch, position, adapt)


def _states_in(path: str) -> list[State]:
    """The states in a file."""
    parent, name = os.path.split(path)
    with folder_at(parent or ".", DEFAULT_ACCESS).open(name) as file:
        if starts_as(file.read(LONGEST_HEAD), "state"):
            return [read_state(whole_file(file).tobytes())]
        saved = read_checkpoint(file, shown(path)).state
    values = [value for _, value in leaves_of(saved)]
    if not (states := [read_state(value) for value in values if type(value) is bytes and starts_as(value, "state")]):
        raise ValueError(f"trace: {shown(path)} holds the state of no iterator or loader")
    return states


def _trace(
    stage: Stage, steps: int | None, state: State | None, epoch: int | None, position: int, adapt: bool
) -> list[Origin]:
    tracer, stream = Tracer(), Stream(stage, Scope(stage, functions=True), state.epoch if state else 0)
    with closing(Runner(stream, Dataset, (OldFiles(), tracer))) as runner:
        if state:
            restore = Restore(adapt=adapt)
            runner.restore((state.position, state.snapshot, stream), state.scope, restore, lambda: None)
            for text in restore.warnings:
                warnings.warn(text, CheckpointWarning, stacklevel=2)
        epoch, position = _goal(state, steps, epoch, position)
        if epoch > stream.epoch:
            runner.go_to((0, None, runner.at[2]._replace(epoch=epoch)))
        runner.advance(position - runner.at[0])
        if runner.has_ended():
            raise IndexError(f"trace: there is no element at position {position}, since the epoch has {runner.at[0]}")
    return _origins(tracer.result.trail())


def _pipeline_of(ds: Dataset | Loader) -> tuple[Stage, int | None]:
    """What runs, and the loader's `steps_per_epoch` if it has one."""
    if not isinstance(ds, Loader):
        return stage_of("trace: ds", ds), None
    if not isinstance(ds.dataset, Dataset):
        raise TypeError(
            f"trace does not know the records behind a {type(ds).__name__}, whose dataset is no ckptds pipeline. "
            "Have each sample carry its index, load an earlier state into a loader, and advance to the batch."
        )
    return ds._stream._stage, ds._steps


def _goal(state: State | None, steps: int | None, epoch: int | None, position: int) -> tuple[int, int]:
    """The element's epoch and position in the pipeline. Epochs of `steps` batches all lie in its epoch 0."""
    start = (0, 0) if state is None else divmod(state.position, steps) if steps else (state.epoch, state.position)
    number: int = checks.optional(checks.natural, start[0])("trace: epoch", epoch)
    position = checks.natural("trace: position", position)
    if start > (number, position):
        raise ValueError(
            f"trace: the state is at position {start[1]} of epoch {start[0]}, which is after position "
            f"{position} of epoch {number}. Give an earlier state, or none."
        )
    if steps and position >= steps:
        raise IndexError(f"trace: there is no element at position {position}, since the epoch has {steps}")
    return (0, number * steps + position) if steps else (number, position)


def _origins(trail: Trail) -> list[Origin]:
    found = [Origin(record.source, None, record.number, record.row) for record in trail]
    in_streams: defaultdict[tuple[Reader, int], list[int]] = defaultdict(list)
    for place, record in enumerate(trail):
        if isinstance(record.stage, Reader) and record.number is None:
            in_streams[record.stage, record.after[0]].append(place)
        elif isinstance(record.stage, OldList) and record.number is not None:
            source, index = record.stage.where_is(record.number)
            found[place] = _in_file(found[place], source, *origins.by_index(source, index))
        elif isinstance(record.stage, FileSource) and record.number is not None:
            found[place] = _in_file(found[place], record.stage, *origins.by_index(record.stage, record.number))
    for (reader, file), places in in_streams.items():
        numbers = origins.by_offsets(reader, file, [trail[place].after[2] for place in places])
        for place, number in zip(places, numbers, strict=True):
            found[place] = _in_file(found[place], reader, file, number)
    return list(dict.fromkeys(found))


def _in_file(origin: Origin, stage: FileSource, file: int, number: Any) -> Origin:
    return origin._replace(path=shown(stage.paths[file]), index=number)
