"""What a stage asks for when it has `num_parallel_calls` and `executor`."""

from __future__ import annotations

import math
import os
import reprlib
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptds.core import checks
from ckptds.core.context import Context
from ckptds.core.fingerprint import function_name
from ckptds.core.stage import Role

if TYPE_CHECKING:
    from concurrent.futures import Executor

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
        """Equal for the same stage of sibling inner datasets, and never for a stage that waits for another."""
        executor = self.executor if isinstance(self.executor, str) else id(self.executor)
        return executor, self.count, self.depth, len(ctx.place)


def workers_of(stage: Any) -> Workers | None:
    """The workers of a stage, or None if it runs in its consumer's thread."""
    count, executor = stage.num_parallel_calls, stage.executor
    if count is None and executor == "thread":
        return None
    if count is None or count == checks.AUTOTUNE:
        count = usable_cpus()
    functions = ", ".join(function_name(each) for each in stage.fields(Role.FUNCTION).values() if each is not None)
    return Workers(count, executor, f"{stage.op}({functions})", stage.depth)


def usable_cpus() -> int:
    """How many CPUs this process may keep busy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(allowed, cpu_quota())))


@cache
def cpu_quota(membership: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup") -> float:
    """The tightest limit, in CPUs, on this process's control group and those above it."""
    from pathlib import Path  # Slow to import, and needed only for AUTOTUNE.

    root = Path(mount)
    folders = {root, root / "cpu"}
    with suppress(OSError):
        for line in Path(membership).read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                path = Path(group.lstrip("/"))
                folders.update(root / ("cpu" if controllers else "") / each for each in (path, *path.parents))
    limits = [math.inf]
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No limit reads "max" in version 2, and -1 in version 1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    limits.append(quota / period)
    return min(limits)
