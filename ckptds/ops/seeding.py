"""Seeding the global generators for one call of a user's function."""

import os
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ckptds.errors import SetupError
from ckptds.kernel.stage import Stage
from ckptds.parallel import workers
from ckptds.parallel.pool import current

USE_PROCESSES = (
    "with a seed it sets the global generators, which a thread would share with the trainer. "
    "Give it executor='process', or run it with no workers and with no prefetch or parallel stage after it"
)

_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


def seed_globals(seed: int) -> None:
    """Set the global generators from a 128-bit seed. Outside a worker, do so only within `call_seeded`."""
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.manual_seed(seed >> 64)


def check_reading_ahead(stage: Stage) -> None:
    """Raise now what a seeded map in `stage` would raise at its first element, which may come days into the run."""
    seeded = (each for each in stage.walk() if each.tag == "seeded_map")
    if not workers.in_worker and not all(map(workers.workers_of, seeded)):
        raise SetupError(f"map: {USE_PROCESSES}.")


def call_seeded(seed: int, function: Callable[[Any], Any], element: Any, trainer: int | None) -> Any:
    """`function(element)`, with the generators set from a 128-bit seed. It must not run in the process `trainer`."""
    if not workers.in_worker and (current.job is not None or trainer == os.getpid()):
        raise SetupError(f"map: {USE_PROCESSES}.")
    torch = sys.modules.get("torch")
    generator = getattr(torch, "default_generator", None)
    with _lock:
        # Nothing else in a worker can depend on the generators, so it saves the cost of putting them back.
        states = None if workers.in_worker else (random.getstate(), np.random.get_state(legacy=False))
        torch_state = generator.get_state() if generator and states else None
        try:
            seed_globals(seed)
            result = function(element)
        finally:
            if states:
                random.setstate(states[0])
                np.random.set_state(states[1])
                if generator:
                    generator.set_state(torch_state)
    if torch is None and _has_drawn(sys.modules.get("torch")):
        raise SetupError(
            "map: the function imported torch and drew from its generator, which could not be seeded beforehand. "
            "Import torch at the top of the function's module, or in init=."
        )
    return result


def _has_drawn(torch: Any) -> bool:
    if getattr(torch, "default_generator", None) is None:
        return False
    return not torch.equal(torch.Generator().manual_seed(torch.initial_seed()).get_state(), torch.get_rng_state())
