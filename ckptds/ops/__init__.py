"""The operators, one family a file. They work on stages and never import the `Dataset` facade."""

from typing import TYPE_CHECKING

from ckptds.common.lazy import lazy_submodules

if TYPE_CHECKING:
    from ckptds.ops import (
        accumulating,
        arrays,
        batching,
        budgets,
        cache,
        choosing,
        combining,
        counting,
        epochs,
        filtering,
        generators,
        grouping,
        interleave,
        mapping,
        mixing,
        packing,
        parts,
        prefetch,
        ranges,
        repeating,
        sequences,
        shuffling,
        splitting,
        stateful,
        unbatching,
        windows,
    )
else:
    __getattr__ = lazy_submodules(__name__)

__all__ = [
    "accumulating",
    "arrays",
    "batching",
    "budgets",
    "cache",
    "choosing",
    "combining",
    "counting",
    "epochs",
    "filtering",
    "generators",
    "grouping",
    "interleave",
    "mapping",
    "mixing",
    "packing",
    "parts",
    "prefetch",
    "ranges",
    "repeating",
    "sequences",
    "shuffling",
    "splitting",
    "stateful",
    "unbatching",
    "windows",
]
"""The modules that define stages. A program loads only those that it uses."""
