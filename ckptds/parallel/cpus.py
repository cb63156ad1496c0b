"""What `AUTOTUNE` stands for: the CPUs that this process may use."""

import math
import os
from contextlib import suppress
from functools import cache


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
