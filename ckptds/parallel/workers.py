"""What a stage asks for when it has `num_parallel_calls` and `executor`."""

from __future__ import annotations

import reprlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptds.common import checks
from ckptds.kernel.context import Context
from ckptds.kernel.profiling import name_of
from ckptds.parallel.cpus import usable_cpus

if TYPE_CHECKING:
    from concurrent.futures import Executor

in_worker = False
"""This process is one of our own workers."""

own_executor = checks.one_of("thread", "process")


def any_executor(name: str, value: Any) -> Any:
    if isinstance(value, str):
        if value in ("thread", "process"):
            return value
    else:
        from concurrent.futures import Executor

        if isinstance(value, Executor):
            return value
    kind = ValueError if isinstance(value, str) else TypeError
    raise kind(f"{name} must be 'thread', 'process' or a concurrent.futures.Executor, but got {reprlib.repr(value)}")


class Workers(NamedTuple):
    count: int  # type: ignore[assignment]
    executor: str | Executor
    name: str
    """The stage, as messages call it."""
    depth: int

    def key(self, ctx: Context) -> Hashable:
        """Equal for the same stage of sibling inner datasets, and never for a stage that runs inside another."""
        executor = self.executor if isinstance(self.executor, str) else id(self.executor)
        return executor, self.count, self.depth, len(ctx.inner_path), ctx.nesting


def workers_of(stage: Any) -> Workers | None:
    """The workers of a stage, or None if it runs in its consumer's thread."""
    count, executor = stage.num_parallel_calls, stage.executor
    if count is None and executor == "thread":
        return None
    if count is None or count == checks.AUTOTUNE:
        count = usable_cpus()
    return Workers(count, executor, name_of(stage), stage.facts.depth)
