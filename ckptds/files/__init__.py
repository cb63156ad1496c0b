"""Files, one format a module. It is loaded on first use, which registers all its operators."""

from ckptds.files import cache, csv, jsonl, lines, listing, parquet, saved, tar, tfrecord, tokens

__all__ = ["cache", "csv", "jsonl", "lines", "listing", "parquet", "saved", "tar", "tfrecord", "tokens"]
