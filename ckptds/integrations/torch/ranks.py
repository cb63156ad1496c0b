"""What ranks tell each other through the process group's store. A collective would hang where one rank acts alone."""

import os
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ckptds.errors import CheckpointWarning
from ckptds.kernel.stage import Stage
from ckptds.ops.counting import Shard
from ckptds.plans.listings import LISTED_DIFFERENTLY, listings_of
from ckptds.plans.ranks import Distribute

_used: Counter[str] = Counter()


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def next_slot(name: str) -> tuple[Any, str]:
    """The store, and a key in it. The ranks' nth calls with one name get the same key."""
    _used[name] += 1
    key = f"ckptds/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}/{_used[name]}"
    return dist.distributed_c10d._get_default_store(), key


def compare_listings(stage: Stage) -> bool:
    """Warn if the ranks share out files that they have listed differently. False if there are no other ranks yet."""
    if (world := rank_and_world()[1]) == 1:
        return False
    if any(_is_shared_out(each, world) for each in stage.walk()):
        agreed = []
        for patterns, names in listings_of(stage).items():
            store, key = next_slot(f"files/{patterns}")
            with suppress(dist.DistError):  # The store goes with rank 0, which may have finished.
                agreed.append(store.compare_set(key, "", names) == names.encode())  # The first to come sets it.
        if not all(agreed):
            warnings.warn(LISTED_DIFFERENTLY, CheckpointWarning, stacklevel=3)
    return True


def _is_shared_out(stage: Stage, world: int) -> bool:
    if isinstance(stage, Distribute):
        return stage.world_size > 1
    return isinstance(stage, Shard) and stage.num_shards == world
