"""Inner datasets inside a worker process: their cursors live here between requests."""

import time
from typing import Any

from ckptds.core.context import Context, Resources, Restore
from ckptds.core.cursor import Cursor
from ckptds.core.layout import Snapshot
from ckptds.core.stage import Stage
from ckptds.parallel.ahead import Entry, Failure
from ckptds.parallel.weight import weigh

_SECONDS = 0.02
_BYTES = 2 << 20

_resources = Resources()
_cursors: dict[int, Cursor[Any]] = {}


def open_stream(number: int, stage: Stage, ctx: Context, state: Snapshot) -> tuple[Snapshot, Restore]:
    """The snapshot at `state`, and what the restore has to report."""
    close_stream(number)
    cursor = _cursors[number] = stage.open(ctx._replace(resources=_resources), state)
    ctx.restore.finish()
    return cursor.snapshot(), ctx.restore


def read_stream(number: int, count: int) -> tuple[list[Entry], bool]:
    """Up to `count` entries, fewer if they are slow or large; and whether the last is the end, without an element."""
    cursor = _cursors[number]
    entries: list[Entry] = []
    deadline = time.perf_counter() + _SECONDS
    try:
        for element in cursor.elements:
            entries.append((element, cursor.snapshot()))
            if len(entries) == 1:
                count = min(count, _BYTES // weigh(element))
            if len(entries) >= count or time.perf_counter() > deadline:
                return entries, False
        entries.append((None, cursor.snapshot()))
        return entries, True
    except BaseException as error:
        return [*entries, (Failure(error), None)], False


def advance_stream(number: int, count: int) -> tuple[int, Snapshot]:
    cursor = _cursors[number]
    return cursor.advance(count), cursor.snapshot()


def close_stream(number: int) -> None:
    if number in _cursors:
        _cursors.pop(number).close()
