"""Some sources cannot be started twice. A restore's check starts one, and leaves it here for the real run."""

from contextlib import suppress
from typing import Any

from ckptds.kernel.context import Closeable, Context
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Stage
from ckptds.kernel.witness import Recorder


class Spares:
    def __init__(self) -> None:
        self._left: dict[Stage, tuple[tuple[int, ...], Closeable]] = {}

    @classmethod
    def of(cls, ctx: Context) -> "Spares":
        return ctx.resources.get(cls, cls)

    def wants(self, stage: Stage, ctx: Context) -> bool:
        """Whether this is a check, and has left nothing for the stage yet."""
        return Recorder.of(ctx).is_check and stage not in self._left

    def leave(self, stage: Stage, ctx: Context, spare: Closeable) -> None:
        self._left[stage] = ctx.epoch, spare

    def take(self, stage: Stage, ctx: Context, state: Snapshot) -> Any:
        """The stage's spare, or None. A pass that begins in another epoch gets none, since it may want other data."""
        if Recorder.of(ctx).is_check or stage not in self._left:
            return None
        epoch, spare = self._left.pop(stage)
        if state is None and epoch != ctx.epoch:
            spare.close()
            return None
        return spare

    def close(self) -> None:
        while self._left:
            with suppress(KeyError):
                self._left.popitem()[1][1].close()

    rest = close
