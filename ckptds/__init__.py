"""Input pipelines that resume exactly."""

import importlib as _importlib
import typing as _typing

from ckptds import codec
from ckptds.codec.tensors import parse_tensor, serialize_tensor
from ckptds.core.cardinality import INFINITE, UNKNOWN
from ckptds.core.checks import AUTOTUNE
from ckptds.dataset import Dataset
from ckptds.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptBlobError,
    MismatchError,
    NotSerializableError,
    OutOfRangeError,
)
from ckptds.iterator import DatasetIterator

if _typing.TYPE_CHECKING:
    from ckptds.loader import Loader
    from ckptds.portable import resume, unwrap_dataset, wrap_dataset
    from ckptds.readers import (
        parse_example,
        read_csv,
        read_jsonl,
        read_lines,
        read_parquet,
        read_tar,
        read_tfrecord,
        read_tokens,
    )
    from ckptds.state.describing import describe_state
    from ckptds.state.merging import merge_states
    from ckptds.state.store import CheckpointStore

__version__ = "0.1.0"

__all__ = [
    "AUTOTUNE",
    "INFINITE",
    "UNKNOWN",
    "CheckpointError",
    "CheckpointStore",
    "CheckpointWarning",
    "CorruptBlobError",
    "Dataset",
    "DatasetIterator",
    "Loader",
    "MismatchError",
    "NotSerializableError",
    "OutOfRangeError",
    "codec",
    "describe_state",
    "merge_states",
    "parse_example",
    "parse_tensor",
    "read_csv",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_tar",
    "read_tfrecord",
    "read_tokens",
    "resume",
    "serialize_tensor",
    "unwrap_dataset",
    "wrap_dataset",
]

# What not every program needs is loaded on first use, to keep `import ckptds` quick.
_MODULES = {
    "CheckpointStore": "state.store",
    "Loader": "loader",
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
