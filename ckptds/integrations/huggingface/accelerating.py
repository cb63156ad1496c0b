"""`prepare`: one rank's loader for a loop written with Accelerate."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.state import GradientState

from ckptds.dataset import Dataset
from ckptds.errors import MismatchError
from ckptds.integrations.torch import TorchLoader
from ckptds.kernel.stage import stage_of
from ckptds.loader import Pass
from ckptds.restoring.runner import Place


def prepare(accelerator: Accelerator, ds: Dataset, **options: Any) -> TorchLoader:
    """This rank's loader, on its device. `accelerator.save_state` and `load_state` save and restore its position.

    Args:
        accelerator: Says which rank this is. Do not hand the result to `accelerator.prepare` as well.
        ds: Global batches. Each rank gets some rows of every one, so a checkpoint resumes on any number of ranks.
        options: Those of `TorchLoader`, such as `steps_per_epoch` and `pin_memory`.

    >>> from accelerate import Accelerator
    >>> loader = prepare(Accelerator(cpu=True), Dataset.range(4).batch(2))
    >>> list(loader)
    [tensor([0, 1]), tensor([2, 3])]
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"prepare: accelerator must be an Accelerator, but got {type(accelerator).__name__}")
    if any(stage.op == "distribute" for stage in stage_of("prepare: ds", ds).walk()):
        raise ValueError("prepare: it gives each rank its rows itself, so leave distribute out of ds")
    config = accelerator.parallelism_config
    sharing = config.non_data_parallel_size if config else 1
    share = ds.distribute(accelerator.num_processes // sharing, accelerator.process_index // sharing)
    options.setdefault("device", accelerator.device if accelerator.device_placement else None)
    loader = _PreparedLoader(share, **options)
    if accelerator not in _prepared:
        accelerator.register_for_checkpointing(_prepared.setdefault(accelerator, _Loaders()))
    _prepared[accelerator].add(loader)
    return loader


class _Loaders:
    """An accelerator's loaders that the program still has, in order. That leaves out a finished evaluation's."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[TorchLoader]] = []

    def __iter__(self) -> Iterator[TorchLoader]:
        return (loader for each in self._references if (loader := each()) is not None)

    def add(self, loader: TorchLoader) -> None:
        self._references = list(map(weakref.ref, [*self, loader]))

    def state_dict(self) -> dict[str, Any]:
        return {"loaders": [loader.state_dict() for loader in self]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        loaders, states = list(self), state_dict["loaders"]
        if len(loaders) != len(states):
            raise MismatchError(
                f"cannot restore: the saved run held {len(states)} of prepare's loaders, and this one holds "
                f"{len(loaders)}. Before load_state, prepare just those that it held, in the same order. A loader for "
                "evaluation counts as long as a variable refers to it."
            )
        for loader, state in zip(loaders, states, strict=True):
            loader.load_state_dict(state)


_prepared: weakref.WeakKeyDictionary[Accelerator, _Loaders] = weakref.WeakKeyDictionary()


class _PreparedLoader(TorchLoader):
    """Tells `accelerator.accumulate` of an epoch's last batch, so that no gradient is carried into the next epoch."""

    _is_registered = True
    remainder = 0
    """No row is repeated to fill a batch, so `gather_for_metrics` has none to drop."""

    @property
    def end_of_dataloader(self) -> bool:
        return self.position == 0

    def _begin_pass(self, on_batch: Callable[[Place], None] | None = None) -> Pass:
        return _AnnouncedPass(self, on_batch)


class _AnnouncedPass(Pass):
    def __next__(self) -> Any:
        state = GradientState()
        state._remove_dataloader(self._loader)
        batch = super().__next__()
        state._add_dataloader(self._loader)  # With each batch, since another loader's pass may have been broken off.
        return batch
