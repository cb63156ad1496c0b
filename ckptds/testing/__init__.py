"""Checks that a pipeline resumes exactly: a `Dataset`, or any iterator or loader with state methods.

They raise `AssertionError`, so they work in any test runner. Only `fuzz_restore_points` and `strategies` need the
`testing` extra.
"""

import importlib
from types import ModuleType

from ckptds.testing.checks import (
    fuzz_restore_points,
    run_core_tests,
    verify_deterministic,
    verify_different_dataset,
    verify_error_on_save,
    verify_every_break,
    verify_exhausted_iterator,
    verify_fully_used_iterator,
    verify_multiple_breaks,
    verify_new_process,
    verify_next,
    verify_reset_restored_iterator,
    verify_restore_into_used_iterator,
    verify_restore_twice,
    verify_resume,
    verify_run_with_breaks,
    verify_save_after_restore,
    verify_save_does_not_disturb,
    verify_unused_iterator,
)
from ckptds.testing.drilling.conducting import DrillReport, drill

__all__ = [
    "DrillReport",
    "drill",
    "fuzz_restore_points",
    "run_core_tests",
    "verify_deterministic",
    "verify_different_dataset",
    "verify_error_on_save",
    "verify_every_break",
    "verify_exhausted_iterator",
    "verify_fully_used_iterator",
    "verify_multiple_breaks",
    "verify_new_process",
    "verify_next",
    "verify_reset_restored_iterator",
    "verify_restore_into_used_iterator",
    "verify_restore_twice",
    "verify_resume",
    "verify_run_with_breaks",
    "verify_save_after_restore",
    "verify_save_does_not_disturb",
    "verify_unused_iterator",
]


def __getattr__(name: str) -> ModuleType:
    if name == "strategies":
        return importlib.import_module("ckptds.testing.strategies")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
