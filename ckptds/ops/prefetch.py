"""`prefetch`: read the input ahead on a thread."""

from typing import Any

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor
from ckptds.kernel.facts import Facts, one_to_one
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Indices, Role, Unary, arg
from ckptds.ops.seeding import check_reading_ahead
from ckptds.parallel.ahead import read_ahead
from ckptds.parallel.cpus import usable_cpus

_DEEPEST_AUTOTUNE = 16


def _depth(name: str, value: Any) -> int:
    return checks.AUTOTUNE if checks.whole(name, value) == checks.AUTOTUNE else int(checks.natural(name, value))


class Prefetch(Unary):
    op = "prefetch"
    transparent = True

    buffer_size: int = arg(_depth, Role.RUNNING)

    @lazy
    def facts(self) -> Facts:
        return one_to_one(self)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        if self.buffer_size == 0:
            return ctx.open(self.input, state)
        check_reading_ahead(self.input)
        tuned = self.buffer_size == checks.AUTOTUNE
        depth = min(2 * usable_cpus(), _DEEPEST_AUTOTUNE) if tuned else self.buffer_size
        return read_ahead(self.input, depth, ctx, state)

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        return ctx.fetch(self.input, indices)
