"""`prepare`: one rank's loader for a loop written with Accelerate."""

from collections.abc import Callable
from typing import Any

from accelerate import Accelerator
from accelerate.state import GradientState

from ckptds.dataset import Dataset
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
    accelerator.register_for_checkpointing(loader)
    return loader


class _PreparedLoader(TorchLoader):
    """Tells `accelerator.accumulate` of an epoch's last batch, so that no gradient is carried into the next epoch."""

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
