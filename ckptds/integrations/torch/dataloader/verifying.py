"""A restore's check of the dataset and its transforms: an early batch is made again."""

import warnings
from typing import TYPE_CHECKING, Any

from ckptds.dataset import Dataset
from ckptds.errors import CheckpointWarning
from ckptds.integrations.torch.dataloader.fetching import Fetch
from ckptds.integrations.torch.dataloader.source import digest_of
from ckptds.kernel.context import Context, Restore

if TYPE_CHECKING:
    from ckptds.integrations.torch.dataloader.loader import DataLoader


def agrees_with(loader: "DataLoader[Any]", witness: tuple[Any, ...], warning: str, adapt: bool) -> bool:
    """The batch is made on the workers that will go on with the run. `warning` has a place for what is wrong."""
    source, runner = loader._source, loader._batches._runner
    at = runner.at
    source.rehearsal = Fetch(*witness[:-1])
    runner.go_to((0, None, at[2]))
    cursor = Context(runner._resources, Dataset, Restore()).open(loader._stage)
    try:
        problem = "differs" if digest_of(next(cursor.elements)) != witness[-1] else ""
    except Exception as error:
        problem = f"now raises {error!r}"
    finally:
        source.rehearsal = None
        cursor.close()
        runner.go_to(at)
    if problem and not adapt:
        warnings.warn(
            f"DataLoader: {warning.format(problem)} The run goes on with them as they are. If that is meant, load "
            "the state with adapt=True or verify=False.",
            CheckpointWarning,
            stacklevel=4,
        )
    return not problem
