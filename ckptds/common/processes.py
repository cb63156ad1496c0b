"""Which of a job's processes this is."""

import os
import sys

_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")


def launched_rank() -> int | None:
    """The rank that PyTorch or a launcher has given this process, if any."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return next((int(os.environ[name]) for name in _RANKS if os.environ.get(name, "").isdecimal()), None)


def is_foreign_worker() -> bool:
    """Whether this is a worker of a `DataLoader` or of a `multiprocessing.Pool`."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.current_process().daemon)
