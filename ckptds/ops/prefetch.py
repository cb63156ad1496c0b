"""`prefetch`: read the input ahead on a thread."""

from typing import Any

from ckptds.core import checks
from ckptds.core.context import Context
from ckptds.core.cursor import Cursor
from ckptds.core.indexing import Reindexing
from ckptds.core.layout import Snapshot
from ckptds.core.stage import Role, Stage, arg
from ckptds.parallel.ahead import AheadCursor, LocalFeed
from ckptds.parallel.workers import usable_cpus

_DEEPEST_AUTOTUNE = 16


def _depth(name: str, value: Any) -> int:
    return checks.AUTOTUNE if checks.whole(name, value) == checks.AUTOTUNE else int(checks.natural(name, value))


class Prefetch(Reindexing):
    op = "prefetch"
    transparent = True
    follows_distribute = True

    buffer_size: int = arg(_depth, Role.RUNNING)

    def measure(self) -> int:
        return self.input.cardinality

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        if self.buffer_size == 0:
            return self.input.open(ctx, state)
        feed = LocalFeed(self.input, ctx)
        tuned = self.buffer_size == checks.AUTOTUNE
        feed.capacity = min(2 * usable_cpus(), _DEEPEST_AUTOTUNE) if tuned else self.buffer_size
        return AheadCursor(feed, state)

    def tolerant(self) -> Stage | None:
        return self._over(self.input.tolerant())

    def for_rank(self, world_size: int, rank: int) -> Stage | None:
        return self._over(self.input.for_rank(world_size, rank))

    def _over(self, source: Stage | None) -> Stage | None:
        return None if source is None else self.twin(input=source)
