"""Input pipelines that resume exactly."""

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
