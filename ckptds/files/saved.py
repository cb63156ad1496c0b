"""Dataset.save and Dataset.load."""

import os
from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64

from ckptds.files.identity import identify_names
from ckptds.files.indexed import IndexedFiles
from ckptds.files.paths import PathName, file_system, for_each, is_url, path_text
from ckptds.files.storage import open_stored

if TYPE_CHECKING:
    from ckptds.core.records import RecordFile


def open_records(path: str) -> "RecordFile":
    from ckptds.core.records import RecordFile

    stored = open_stored(path)
    return RecordFile(stored.buffered(), stored.where)


class Load(IndexedFiles):
    op = "load"

    def open_file(self, path: str) -> "RecordFile":
        return open_records(path)

    def identify(self) -> dict[str, Any]:
        """Nothing is sampled: a record file carries a digest of all that it holds."""
        ends = for_each(_read_ends, self.paths)
        content = xxh3_64(b"".join(digest for _, digest in ends)).hexdigest()
        return identify_names(self.paths) | {"elements": sum(count for count, _ in ends), "content": content}


def _read_ends(path: str) -> tuple[int, bytes]:
    with closing(open_records(path)) as records:
        return len(records), records.digest


def save(elements: Iterable[Any], path: PathName) -> None:
    """Write `elements` as a record file, which takes the place of `path` only when it is whole."""
    import tempfile

    from ckptds.core.records import RecordWriter

    target = path_text("path", path)
    if is_url(target):
        system, key = file_system(target)
        with tempfile.TemporaryDirectory() as folder:
            save(elements, local := os.path.join(folder, "records"))
            system.put_file(local, key)
        return
    writer = RecordWriter(target, None)
    try:
        for element in elements:
            writer.append(element)
        writer.commit()
    finally:
        writer.discard()
