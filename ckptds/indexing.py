"""`build_index`: an index ahead of time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ckptds.common import checks
from ckptds.dataset import Dataset
from ckptds.files.indexes.base import WITH_INDEX
from ckptds.files.indexes.building import IndexReport, update
from ckptds.files.indexes.stages import IndexedReader, index_path
from ckptds.files.sequential import Reader
from ckptds.kernel.stage import stage_of
from ckptds.storage.urls import PathName

if TYPE_CHECKING:
    from concurrent.futures import Executor

__all__ = ["IndexReport", "build_index"]


def build_index(
    ds: Dataset[Any], index: PathName, *, executor: Executor | None = None, check: bool = False
) -> IndexReport:
    """Build the index of a reader's files, or bring it up to date by reading those that are new or have changed.

    Args:
        ds: A reader of lines, JSONL, CSV, TFRecord, tar or your own format, with all its arguments but `index`.
        index: The path or URL of the index, to pass to the reader as `index=` afterwards.
        executor: Runs one task for each file. Anything with `submit` will do, such as Dask's `client.get_executor()`.
        check: Also parse every record, and report the bad ones. A reader with `on_error="skip"` is always checked.

    >>> from pathlib import Path
    >>> _ = Path("a.jsonl").write_text("1\\n2\\n3\\n")
    >>> ckptds.build_index(ckptds.read_jsonl("*.jsonl"), "data.index")
    IndexReport(files=1, scanned=1, records=3, bad_records=0, problems=[])
    >>> ckptds.read_jsonl("*.jsonl", index="data.index")[2]
    3
    """
    reader = stage_of("build_index: ds", ds)
    if isinstance(reader, IndexedReader):
        raise ValueError("build_index: pass the reader without index=, so that it looks up the files as they are now")
    if not isinstance(reader, Reader) or not issubclass(WITH_INDEX.get(type(reader), object), IndexedReader):
        raise ValueError(
            "build_index: ds must be read_lines, read_jsonl, read_csv, read_tfrecord, read_tar or read_records, "
            f"with nothing after it, but ends in {reader.op}"
        )
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"build_index: executor must have a submit method, but got {executor!r}")
    check = checks.flag("build_index: check", check) or reader.on_error == "skip"
    return update(reader, index_path("build_index: index", index), check, executor)
