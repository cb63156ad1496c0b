"""The hook that makes `torch.distributed.checkpoint` keep the state of a rank that reads the loader.

Of the copies that ranks offer under one key, it keeps any one. Ranks cannot compare theirs first, since a collective
would hang wherever some rank leaves the loader out of the checkpoint. So an idle rank offers nothing.
"""

import re
from types import FrameType
from typing import Any

import torch.distributed

from ckptds.common.callers import is_in, stack
from ckptds.loader import Loader

__all__: list[str] = []


def on_state_dict(loader: Loader, caller: FrameType) -> dict[str, Any] | None:
    if caller.f_code.co_name != "_stateful_to_state_dict" or not torch.distributed.is_initialized():
        return None
    if loader._partial or loader._has_moved():
        return None
    names: dict[str, Any] = {}
    for frame in stack(caller):
        if is_in(frame, "torch.distributed.checkpoint.state_dict_saver"):
            names |= frame.f_locals
    if names.get("no_dist") or not names.get("use_collectives", True):  # Each rank writes a checkpoint of its own.
        return None
    rank = torch.distributed.get_rank(names.get("process_group"))
    has_own_key = str(rank) in re.findall(r"[1-9]\d*", str(names.get("key")))
    is_own_share = any(stage.op == "shard" for stage in loader._stage.walk())
    return None if rank == 0 or has_own_key or is_own_share else {}
