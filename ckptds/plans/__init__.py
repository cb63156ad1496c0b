"""Rewrites of a pipeline into another that runs differently and makes the same snapshots. One concern a file."""

from typing import TYPE_CHECKING

from ckptds.common.lazy import lazy_submodules

if TYPE_CHECKING:
    from ckptds.plans import errors, ranks
else:
    __getattr__ = lazy_submodules(__name__)

__all__ = ["errors", "ranks"]
"""The modules that define stages. A program loads only those that it uses."""
