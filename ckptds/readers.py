"""The readers: datasets made from files.

`paths` is a path, a glob, an fsspec URL or a list of them. A path that exists is never read as a glob, a glob's matches
are sorted, and a list keeps its order. A range such as `s{000..127}.tar` stands for a list. Text, TFRecord and tar
files may be compressed with gzip or zstd. A record over `max_record_bytes` is refused before it is read into memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from ckptds.dataset import Dataset
from ckptds.files.csv import ReadCsv
from ckptds.files.example import parse_example
from ckptds.files.jsonl import ReadJsonl
from ckptds.files.lines import ReadLines
from ckptds.files.parquet import ReadParquet
from ckptds.files.paths import Paths
from ckptds.files.source import MAX_RECORD_BYTES
from ckptds.files.tar import ReadTar
from ckptds.files.tfrecord import ReadTfrecord
from ckptds.files.tokens import ReadTokens

__all__ = [
    "parse_example",
    "read_csv",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_tar",
    "read_tfrecord",
    "read_tokens",
]


def read_lines(paths: Paths, *, encoding: str = "utf-8", max_record_bytes: int = MAX_RECORD_BYTES) -> Dataset:
    r"""Each line of some text files as a `str`, without its line end (LF or CRLF) and without a byte order mark.

    >>> from pathlib import Path
    >>> _ = Path("a.txt").write_bytes(b"one\r\n\r\ntwo")
    >>> list(ckptds.read_lines("*.txt"))
    ['one', '', 'two']
    """
    return Dataset(ReadLines(paths, max_record_bytes, encoding))


def read_jsonl(paths: Paths, *, encoding: str = "utf-8", max_record_bytes: int = MAX_RECORD_BYTES) -> Dataset:
    r"""The JSON value on each line of some files. Blank lines are passed over.

    >>> from pathlib import Path
    >>> _ = Path("a.jsonl").write_text('{"text": "hi"}\n\n[1, null]\n')
    >>> list(ckptds.read_jsonl("a.jsonl"))
    [{'text': 'hi'}, [1, None]]
    """
    return Dataset(ReadJsonl(paths, max_record_bytes, encoding))


def read_csv(
    paths: Paths,
    *,
    delimiter: str | None = None,
    skip_rows: int = 0,
    types: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Dataset:
    r"""Each row of some CSV files as a dict, keyed by that file's header.

    Without `delimiter` it is a comma, and a file that seems to use another is an error. `skip_rows` is the number of
    lines above the header. Values are `str`, except in the columns that `types` maps to `int`, `float`, `bool` or a
    numpy type of one of those kinds.

    >>> from pathlib import Path
    >>> _ = Path("a.csv").write_text('label,text\n1,"two\nlines"\n')
    >>> list(ckptds.read_csv("a.csv", types={"label": int}))
    [{'label': 1, 'text': 'two\nlines'}]
    """
    return Dataset(ReadCsv(paths, max_record_bytes, encoding, delimiter, skip_rows, types))


def read_parquet(
    paths: Paths, *, columns: Sequence[str] | None = None, max_record_bytes: int = MAX_RECORD_BYTES
) -> Dataset:
    """Each row of some Parquet files as a dict of Python values: of all columns, or only of `columns`.

    >>> import pyarrow, pyarrow.parquet
    >>> pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2], "text": ["a", "b"]}), "a.parquet")
    >>> ds = ckptds.read_parquet("a.parquet", columns=["text"])
    >>> len(ds), list(ds)
    (2, [{'text': 'a'}, {'text': 'b'}])
    """
    return Dataset(ReadParquet(paths, max_record_bytes, columns))


def read_tfrecord(paths: Paths, *, max_record_bytes: int = MAX_RECORD_BYTES) -> Dataset:
    """Each record of some TFRecord files as `bytes`, with its checksums verified. See also `parse_example`.

    >>> from pathlib import Path
    >>> _ = Path("a.tfrecord").write_bytes(bytes.fromhex("020000000000000078270b34686913d60856"))
    >>> list(ckptds.read_tfrecord("a.tfrecord"))
    [b'hi']
    """
    return Dataset(ReadTfrecord(paths, max_record_bytes))


def read_tar(paths: Paths, *, max_record_bytes: int = MAX_RECORD_BYTES) -> Dataset:
    """The samples of some WebDataset archives: adjacent files whose names agree up to the first dot.

    A sample is a dict with that shared name as `__key__`, and each file's `bytes` under its extension in lower case.

    >>> import io, tarfile
    >>> with tarfile.open("a.tar", "w") as archive:
    ...     for name, data in {"cat.txt": b"meow", "cat.cls": b"3"}.items():
    ...         member = tarfile.TarInfo(name)
    ...         member.size = len(data)
    ...         archive.addfile(member, io.BytesIO(data))
    >>> list(ckptds.read_tar("a.tar"))
    [{'__key__': 'cat', 'txt': b'meow', 'cls': b'3'}]
    """
    return Dataset(ReadTar(paths, max_record_bytes))


def read_tokens(paths: Paths, length: int, dtype: DTypeLike | None = None) -> Dataset:
    """Rows of `length` tokens from flat `.npy` files, or from bare `.bin` files of `dtype`, with random access.

    Local files are memory-mapped. A row never spans two files: what follows a file's last whole row is left out.

    >>> np.arange(7, dtype="uint16").tofile("a.bin")
    >>> ds = ckptds.read_tokens("a.bin", 3, "uint16")
    >>> len(ds), ds[1]
    (2, array([3, 4, 5], dtype=uint16))
    """
    return Dataset(ReadTokens(paths, length, dtype))
