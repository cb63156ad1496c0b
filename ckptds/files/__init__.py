"""Files, one format a module. It is loaded on first use, which registers all its operators."""

from ckptds.files import (
    cache,
    csv,
    custom,
    indexes,
    json_array,
    jsonl,
    lines,
    listing,
    parquet,
    saved,
    tar,
    tfrecord,
    tokens,
)
from ckptds.storage.paths import Wanted

__all__ = [
    "Wanted",
    "cache",
    "csv",
    "custom",
    "indexes",
    "json_array",
    "jsonl",
    "lines",
    "listing",
    "parquet",
    "saved",
    "tar",
    "tfrecord",
    "tokens",
]
