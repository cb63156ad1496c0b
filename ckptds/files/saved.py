"""Dataset.save and Dataset.load."""

import os
from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64

from ckptds.common.sharing import shared
from ckptds.errors import CorruptBlobError
from ckptds.files.identity import identify_names, start_afresh, tally
from ckptds.files.indexed import IndexedFiles
from ckptds.files.source import FileData
from ckptds.kernel.data import Arguments
from ckptds.storage.access import Access, RequestOptions
from ckptds.storage.filesystem import FileSystem
from ckptds.storage.opening import open_stored
from ckptds.storage.stored import Stored
from ckptds.storage.urls import PathName, is_url, path_text

if TYPE_CHECKING:
    from ckptds.storage.records import RecordFile


def open_records(path: str) -> "RecordFile":
    return _records(open_stored(path))


def _records(stored: Stored) -> "RecordFile":
    from ckptds.storage.records import RecordFile

    return RecordFile(stored.buffered(), stored.where, stored.read)


class _SavedData(FileData):
    def identify(self, stage: "Load") -> Arguments:
        """Nothing is sampled: a record file carries a digest of all that it holds."""
        files = stage.paths
        start_afresh(files)
        ends = shared(("ends", files, files.access.key), lambda: files.each(stage._read_ends))
        vars(stage).setdefault("lengths", [count for count, _ in ends])
        content = xxh3_64(b"".join(digest for _, digest in ends)).hexdigest()
        found = {"elements": sum(count for count, _ in ends), "content": content}
        return identify_names(files) | found | ({"contents": tally(range(len(ends)), ends)} if ends[1:] else {})


class Load(IndexedFiles):
    op = "load"
    data = _SavedData()

    def open_file(self, number: int) -> "RecordFile":
        try:
            return _records(self.paths.open(number))
        except CorruptBlobError as error:
            raise CorruptBlobError(f"{error} Or exclude it, and restore with adapt=True.") from None

    def _read_ends(self, number: int) -> tuple[int, bytes]:
        with closing(self.open_file(number)) as records:
            return len(records), records.digest


def save(elements: Iterable[Any], path: PathName, options: RequestOptions) -> None:
    """Write `elements` as a record file, which takes the place of `path` only when it is whole."""
    import tempfile

    from ckptds.storage.records import RecordWriter

    target, access = path_text("path", path), Access(**options)
    if is_url(target):
        remote = FileSystem(target, access)
        with tempfile.TemporaryDirectory() as folder:
            save(elements, local := os.path.join(folder, "records"), {})
            remote.call("write", "put_file", local, remote.path)
        return
    writer = RecordWriter(target, None)
    try:
        for element in elements:
            writer.append(element)
        writer.commit()
    finally:
        writer.discard()
