"""Whether a data file is still the one that was indexed."""

import os
from collections.abc import Sequence

from ckptds.errors import DataError
from ckptds.files.identity import sample_of
from ckptds.files.indexes.catalog import Shard
from ckptds.identity.content import evenly
from ckptds.storage.paths import Files
from ckptds.storage.stored import Stored, local_version
from ckptds.storage.urls import is_url, shown

_MOST_SIZES, _MOST_OPENED, _FEW_OPENED = 65536, 64, 8

_copies: set[tuple[str, int, str, bytes, bytes]] = set()
"""The versions of files that have been found to fit an index. Sampling a remote file again would take 16 requests."""


def is_untouched(stored: Stored, shard: Shard) -> bool:
    """Whether it is the very file, and not only one that looks the same."""
    return (stored.size, stored.version, stored.stamp) == (shard.size, shard.version, shard.stamp)


def _is_copy(stored: Stored, shard: Shard) -> bool:
    key = stored.path, stored.size, stored.version, stored.stamp, shard.sample
    if key in _copies:
        return True
    if stored.size != shard.size or sample_of(stored) != shard.sample:
        return False
    if stored.version and len(_copies) < _MOST_SIZES:
        _copies.add(key)
    return True


def stale(
    op: str, index: str, path: str, problem: str, way_out: str = "Bring back that file, or exclude it"
) -> DataError:
    return DataError(
        f"{op}: the index {shown(index)} is out of date: {shown(path)} {problem}. {way_out}. "
        "Or run `ckptds index` or ckptds.build_index again, build the dataset anew, and restore with adapt=True."
    )


def open_verified(op: str, index: str, files: Files, number: int, shard: Shard) -> Stored:
    try:
        stored = files.open(number)
    except FileNotFoundError:
        raise stale(op, index, files[number], "is missing") from None
    if (shard.version and is_untouched(stored, shard)) or _is_copy(stored, shard):
        return stored
    stored.close()
    sizes = f" from {shard.size} bytes to {stored.size}" if stored.size != shard.size else ""
    raise stale(op, index, files[number], f"has changed{sizes}")


def verify(op: str, index: str, files: Files, shards: Sequence[Shard]) -> None:
    """Raise now for the changes that are cheap to find. Every file is verified when it is opened."""
    numbers = evenly(len(files), _MOST_OPENED if len(files) <= _MOST_OPENED else _FEW_OPENED)
    resized, touched = [], []
    for number in evenly(len(files), _MOST_SIZES):
        if not is_url(files[number]):
            try:
                status = os.stat(files[number])
            except FileNotFoundError:
                status = None
            if status is None or status.st_size != shards[number].size:
                resized.append(number)
            elif local_version(status) != shards[number].version:
                touched.append(number)
    chosen = [*resized[:1], *(touched[place] for place in evenly(len(touched), _MOST_OPENED)), *numbers]
    files.each(lambda number: open_verified(op, index, files, number, shards[number]).close(), dict.fromkeys(chosen))
