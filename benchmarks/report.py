"""Results as Markdown, and their place in the docs."""

import contextlib
import datetime
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_PACKAGES = ("numpy", "pyarrow", "tensorflow", "tensorflow-cpu", "grain", "torch", "torchdata", "datasets")
_PACKAGES += ("zephon", "tokenizers", "msgspec", "orjson", "isal", "zstandard")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def target(text: str, met: bool) -> str:
    return f"{text}: {'met' if met else '**missed**'}"


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:f}".rstrip("0").rstrip(".")


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{figure(seconds * factor)} {unit}"


def size(count: float) -> str:
    unit, factor = ("MB", 1e6) if count >= 1e6 else ("KB", 1e3) if count >= 1e3 else ("B", 1)
    return f"{figure(count / factor)} {unit}"


def provenance(command: str) -> str:
    import ckptds

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = [f"Python {platform.python_version()}", f"ckptds {ckptds.__version__}"]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return (
        f"<sub>`{command}` on {datetime.date.today()}: {len(os.sched_getaffinity(0))} cores of "
        f"{model[1] if model else platform.machine()}, {memory:.0f} GiB, Linux. {', '.join(versions)}.</sub>"
    )


def with_block(page: str, name: str, content: str) -> str:
    """`page`, with `content` in place of whatever stood between the markers of one generated block."""
    start, end = f"<!-- generated: {name} -->\n", f"<!-- end: {name} -->\n"
    if page.count(start) != 1 or page.count(end) != 1:
        raise ValueError(f"the page must have the lines {start.strip()} and {end.strip()}, once each")
    return f"{page.partition(start)[0]}{start}\n{content}\n\n{end}{page.partition(end)[2]}"
