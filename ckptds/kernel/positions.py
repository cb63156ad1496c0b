"""What a snapshot says about the position alone, for when the files under it have changed."""

from collections.abc import Iterator
from typing import Any

from ckptds.kernel.description import Scope
from ckptds.kernel.inputs import Inputs
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.snapshot import Held, Parts, Sparse, digest_of


def position_digest(snapshot: Snapshot, *, deep: bool = True) -> bytes:
    """Like `digest_of`, without what shows the content of files. With `deep`, the snapshot may not be from a mark."""

    def bare(value: Any) -> Any:
        kind = type(value)
        if kind is Scope:
            return value.outline
        if kind is Held:
            return value.count, value.summary, bare(value.now) if deep else None
        if kind is Parts:
            return [(number, bare(value.known[number])) for number in sorted(value.known)]
        if kind not in (tuple, Sparse, Inputs):
            return value
        items = tuple(value)
        return (*items[:2], items[-2]) if _is_in_a_file(items) else tuple(map(bare, items))

    return digest_of(bare(snapshot))


def _is_in_a_file(value: tuple[Any, ...]) -> bool:
    """A reader's snapshot: the file's number and name, perhaps an offset, a count of records and a stamp."""
    return list(map(type, value)) in ([int, str, int, bytes], [int, str, int, int, bytes])


def shows_files(snapshot: Snapshot) -> bool:
    """Whether a file's content leaves a trace in it."""
    kind = type(snapshot)
    if kind is Scope:
        return any(node.operator.data.in_files for node in snapshot.node.walk())
    if kind is Held:
        return shows_files(snapshot.now)
    if kind is Parts:
        return any(map(shows_files, snapshot.known.values()))
    return kind in (tuple, Sparse, Inputs) and (_is_in_a_file(tuple(snapshot)) or any(map(shows_files, snapshot)))


def counts_of(snapshot: Snapshot) -> Iterator[int]:
    """Its counts, outermost first. Where no inner dataset is open, they make a clock that moves with each element."""
    if type(snapshot) is int:
        yield snapshot
    elif type(snapshot) is Held:
        yield snapshot.count
    elif type(snapshot) is tuple:
        for item in snapshot:
            yield from counts_of(item)
