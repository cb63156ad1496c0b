"""Hooks: the one way in which something that is no operator takes part in a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from ckptds.kernel.chunk import Chunk
    from ckptds.kernel.context import Context
    from ckptds.kernel.cursor import Cursor
    from ckptds.kernel.stage import Indices, Stage


class Hook:
    """A context shows its hooks every stage that is opened or fetched from. None may change a stream or a snapshot.

    The first hook is the outermost: it sees a stage first, and its cursor last. Hooks go to workers with the context.
    """

    def plan(self, pipeline: Stage) -> Stage:
        """What to run in place of a whole pipeline, outermost or inner."""
        return pipeline

    def opening(self, stage: Stage, ctx: Context) -> tuple[Stage, Context]:
        """What to open in place of a stage, and in which context. That context's hooks are then shown the cursor."""
        return stage, ctx

    def opened(self, cursor: Cursor[Any]) -> Cursor[Any]:
        """The cursor, or a stand-in."""
        return cursor

    def fetch(self, stage: Stage, ctx: Context, indices: Indices) -> Chunk | None:
        """`stage.fetch`, if the hook wants to make that call itself."""
        return None

    def added_to(self, ctx: Context) -> Context:
        return ctx._replace(hooks=(*ctx.hooks, self))

    @classmethod
    def find(cls, ctx: Context) -> Self | None:
        """The last hook of this kind that was added."""
        for hook in reversed(ctx.hooks):
            if isinstance(hook, cls):
                return hook
        return None
