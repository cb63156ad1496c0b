"""`GlobalRandom`: the process's global random generators, as one object with state methods."""

import random
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptds.common.extras import require_extra
from ckptds.errors import CheckpointWarning

_ACCELERATORS = ("cuda", "xpu", "mps")


class GlobalRandom:
    """The states of `random`, `np.random` and, if torch is loaded, its generators for the CPU and each device in use.

    Dropout and much else draw from these, so a run resumes exactly only if its checkpoint holds them. Each rank has
    generators of its own: another rank's state is left unused, with a `CheckpointWarning`.

    >>> generators = ckptds.GlobalRandom()
    >>> state = generators.state_dict()
    >>> first = np.random.rand()
    >>> generators.load_state_dict(state)
    >>> np.random.rand() == first
    True
    """

    def state_dict(self) -> dict[str, Any]:
        """Plain values only, so that `torch.load` takes them too."""
        state = {"random": random.getstate(), "numpy": _plain(np.random.get_state(legacy=False))}
        if torch := sys.modules.get("torch"):
            devices = {
                kind: [module.get_rng_state(number).numpy().tobytes() for number in range(module.device_count())]
                for kind in _ACCELERATORS
                if _is_in_use(module := getattr(torch, kind))
            }
            state |= {"torch": torch.get_rng_state().numpy().tobytes(), "devices": devices, "rank": _rank(torch)}
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Set the generators to a saved `state_dict`. Devices that this machine lacks are passed over.

        >>> checkpoint = {"random": ckptds.GlobalRandom().state_dict()}
        >>> ckptds.GlobalRandom().load_state_dict(checkpoint["random"])
        """
        if "torch" in state_dict:
            torch = require_extra("torch", "torch", "restoring torch's generators")
            if state_dict["rank"] != _rank(torch):
                warnings.warn(
                    f"rank {_rank(torch)} keeps its own random generators, since the checkpoint has those of rank "
                    f"{state_dict['rank']}. To resume exactly, save a GlobalRandom on each rank, in its own folder.",
                    CheckpointWarning,
                    stacklevel=2,
                )
                return
            torch.set_rng_state(_tensor(torch, state_dict["torch"]))
            for kind in _ACCELERATORS:
                if states := state_dict["devices"].get(kind):
                    module = getattr(torch, kind)
                    for number, state in enumerate(states[: module.device_count()]):
                        module.set_rng_state(_tensor(torch, state), number)
        random.setstate(state_dict["random"])
        np.random.set_state(state_dict["numpy"])

    def __repr__(self) -> str:
        return "GlobalRandom()"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _is_in_use(module: Any) -> bool:
    """Asking for the state of a device that is not would start it. MPS has no such start."""
    return bool(module.is_initialized() if hasattr(module, "is_initialized") else module.is_available())


def _rank(torch: Any) -> int:
    group = torch.distributed
    return int(group.get_rank()) if group.is_available() and group.is_initialized() else 0


def _tensor(torch: Any, data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
