"""Input pipelines that resume exactly."""

import importlib as _importlib
import typing as _typing

from ckptds import codec
from ckptds.codec.tensors import parse_tensor, serialize_tensor
from ckptds.common import callers as _callers
from ckptds.common.checks import AUTOTUNE
from ckptds.dataset import Dataset
from ckptds.elements.spec import TensorSpec
from ckptds.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptBlobError,
    DataError,
    MismatchError,
    NotSerializableError,
    OutOfRangeError,
    WorkerError,
)
from ckptds.kernel.facts import INFINITE, UNKNOWN

if _typing.TYPE_CHECKING:
    from ckptds.indexing import IndexReport, build_index
    from ckptds.iterator import DatasetIterator
    from ckptds.loader import Loader
    from ckptds.observing.stats import StageStats, Stats
    from ckptds.portable import resume, unwrap_dataset, wrap_dataset
    from ckptds.readers import (
        parse_example,
        read_csv,
        read_json,
        read_jsonl,
        read_lines,
        read_parquet,
        read_records,
        read_tar,
        read_tfrecord,
        read_tokens,
    )
    from ckptds.state.describing import describe_state
    from ckptds.state.generators import GlobalRandom
    from ckptds.state.merging import merge_states
    from ckptds.state.sources import SourceStats
    from ckptds.state.store import Checkpoint, CheckpointStore
    from ckptds.tracing import Origin, trace

__version__ = "0.2.0"

__all__ = [
    "AUTOTUNE",
    "INFINITE",
    "UNKNOWN",
    "Checkpoint",
    "CheckpointError",
    "CheckpointStore",
    "CheckpointWarning",
    "CorruptBlobError",
    "DataError",
    "Dataset",
    "DatasetIterator",
    "GlobalRandom",
    "IndexReport",
    "Loader",
    "MismatchError",
    "NotSerializableError",
    "Origin",
    "OutOfRangeError",
    "SourceStats",
    "StageStats",
    "Stats",
    "TensorSpec",
    "WorkerError",
    "build_index",
    "codec",
    "describe_state",
    "merge_states",
    "parse_example",
    "parse_tensor",
    "read_csv",
    "read_json",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_records",
    "read_tar",
    "read_tfrecord",
    "read_tokens",
    "resume",
    "serialize_tensor",
    "trace",
    "unwrap_dataset",
    "wrap_dataset",
]

# A loader calls the hooks of these modules when code of the package before each one uses it.
_callers.ADAPTERS.update(
    {
        "lightning.pytorch": "ckptds.integrations.lightning",
        "pytorch_lightning": "ckptds.integrations.lightning",
        "torch.distributed.checkpoint.state_dict_saver": "ckptds.integrations.torch.distributed_checkpoint",
        "accelerate": "ckptds.integrations.misuse",
        "transformers.trainer": "ckptds.integrations.misuse",
    }
)

# What not every program needs is loaded on first use, to keep `import ckptds` quick.
_MODULES = {
    "Checkpoint": "state.store",
    "CheckpointStore": "state.store",
    "DatasetIterator": "iterator",
    "GlobalRandom": "state.generators",
    "IndexReport": "indexing",
    "build_index": "indexing",
    "Loader": "loader",
    "Origin": "tracing",
    "trace": "tracing",
    "SourceStats": "state.sources",
    "StageStats": "observing.stats",
    "Stats": "observing.stats",
    "describe_state": "state.describing",
    "merge_states": "state.merging",
    **dict.fromkeys(["resume", "unwrap_dataset", "wrap_dataset"], "portable"),
    **dict.fromkeys(["parse_example", *(name for name in __all__ if name.startswith("read_"))], "readers"),
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'ckptds' has no attribute {name!r}")
        globals()[name] = value = getattr(_importlib.import_module(f"ckptds.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
