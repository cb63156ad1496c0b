"""`index=`: side files of record offsets, which give random access to raw shards."""

from ckptds.files.indexes import parquet, stages

__all__ = ["parquet", "stages"]
