"""Joining the states of all ranks into one."""

import warnings
from collections.abc import Iterable
from typing import Any

from ckptds.codec.envelope import BytesLike
from ckptds.errors import CheckpointWarning, MismatchError
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.snapshot import Parts, digest_of
from ckptds.kernel.stations import locate
from ckptds.kernel.witness import Witness
from ckptds.plans.listings import LISTED_DIFFERENTLY
from ckptds.restoring.diff import Severity, differences
from ckptds.state.blob import read_state, write_state

_ALIKE = "Build the same pipeline over the same data on every rank, and go on from the last checkpoint."


def merge_states(blobs: Iterable[BytesLike]) -> bytes:
    """Join `blobs`, the states of all ranks in any order, into one that restores on any world size.

    Only `partitioned` pipelines need this. Elsewhere every rank has the same state, which merges to itself.

    >>> ds = Dataset.partitioned(lambda i: Dataset.counter(100 * i).batch(1), num_parts=2)
    >>> ranks = [iter(ds.distribute(2, rank)) for rank in range(2)]
    >>> [next(it) for it in ranks]
    [array([0]), array([100])]
    >>> alone = iter(ds)
    >>> alone.restore_state(ckptds.merge_states([it.save_state() for it in ranks]))
    >>> next(alone)
    array([  1, 101])
    """
    if isinstance(blobs, bytes | bytearray | memoryview):
        raise TypeError("merge_states takes a list of states, one for each rank, but got a single blob")
    states = [read_state(blob) for blob in blobs]
    if not states:
        raise ValueError("merge_states needs the state of at least one rank")
    first = states[0]
    for number, state in enumerate(states):
        if state.scope.packed != first.scope.packed:
            for found in differences(locate(first.scope.node, None, ()), state.scope.node):
                if found.severity is not Severity.FUNCTION:
                    raise MismatchError(
                        f"cannot merge: in state {number}, compared with state 0, {found.text}. {_ALIKE}"
                    )
        if (state.epoch, state.position) != (first.epoch, first.position):
            raise MismatchError(
                f"cannot merge: state 0 is at step {first.position} of epoch {first.epoch}, but state {number} is at "
                f"step {state.position} of epoch {state.epoch}. Save on every rank after the same step."
            )
    snapshot, witness = _merged([state.snapshot for state in states]), _joined([state.witness for state in states])
    return write_state(first._replace(snapshot=snapshot, witness=witness))


def _joined(witnesses: list[Witness | None]) -> Witness | None:
    """Each rank has seen the first batches of its own parts."""
    known = [each for each in witnesses if each]
    digests = {part: digest for each in reversed(known) if each[:3] == known[0][:3] for part, digest in each.digests}
    return known[0]._replace(digests=tuple(sorted(digests.items()))) if known else None


def _merged(snapshots: list[Snapshot]) -> Snapshot:
    first = snapshots[0]
    if all(type(each) is Parts and each.total == first.total for each in snapshots):
        versions: dict[int, list[Any]] = {}
        for each in snapshots:
            for number, part in each.known.items():
                versions.setdefault(number, []).append(part)
        if len(versions) < first.total:
            missing = next(number for number in range(first.total) if number not in versions)
            raise MismatchError(
                f"cannot merge: {first.total - len(versions)} of {first.total} parts are missing, part {missing} among "
                "them. Pass the state of every rank."
            )
        listings = {listing for each in snapshots for listing in each.listings}
        if len(dict(listings)) < len(listings):
            warnings.warn(LISTED_DIFFERENTLY, CheckpointWarning, stacklevel=1)
        return Parts(first.total, {number: _agreed(parts) for number, parts in versions.items()})
    if all(type(each) is tuple and len(each) == len(first) for each in snapshots):
        return tuple(_merged(list(items)) for items in zip(*snapshots, strict=True))
    return _agreed(snapshots)


def _agreed(snapshots: list[Snapshot]) -> Snapshot:
    if len(snapshots) > 1 and len(set(map(digest_of, snapshots))) > 1:
        raise MismatchError(
            "cannot merge: the states are at the same step, but their inputs stand at different places. " + _ALIKE
        )
    return snapshots[0]
