"""The readers: datasets made from files.

`paths` is a path, a glob, an fsspec URL or a list of them. A path that exists is never read as a glob, a glob's matches
are sorted, and a list keeps its order. A range such as `s{000..127}.tar` stands for a list. Text, TFRecord and tar
files may be compressed with gzip, zstd, bzip2 or xz. A record over `max_record_bytes` is refused before it is read into
memory.

Every reader also takes these options:

- `on_error`: bad data raises `DataError`. With `"skip"`, a bad record or the rest of a damaged file is dropped and
  logged. It may be turned on at any restore.
- `exclude`: names or globs of files to leave out.
- `storage_options`: a dict for fsspec, such as credentials or an endpoint.
- `retries`: how often a request is repeated after a transient failure.
- `cache_dir`, `cache_size`: a local folder that keeps whole remote files, and the most bytes that it may hold.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, Unpack

from numpy.typing import DTypeLike

from ckptds.dataset import Dataset
from ckptds.files.csv import ReadCsv
from ckptds.files.custom import Parse, ReadRecords
from ckptds.files.example import parse_example
from ckptds.files.indexes.base import ByIndex
from ckptds.files.indexes.opening import reader_stage
from ckptds.files.json_array import ReadJson
from ckptds.files.jsonl import ReadJsonl
from ckptds.files.lines import ReadLines
from ckptds.files.parquet import ReadParquet
from ckptds.files.parquet_folders import is_table_file
from ckptds.files.source import MAX_RECORD_BYTES
from ckptds.files.tar import ReadTar
from ckptds.files.tfrecord import ReadTfrecord
from ckptds.files.tokens import ReadTokens
from ckptds.storage.paths import FileOptions, PathName, Paths, Wanted

__all__ = [
    "parse_example",
    "read_csv",
    "read_json",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_records",
    "read_tar",
    "read_tfrecord",
    "read_tokens",
]

OnError: TypeAlias = Literal["raise", "skip"]


def read_lines(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    index: PathName | None = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[FileOptions],
) -> Dataset[str]:
    r"""Each line of some text files as a `str`, without its line end (LF or CRLF) and without a byte order mark.

    Args:
        paths: A path, a glob, a URL, or a list of them.
        encoding: The text encoding. A byte order mark decides among the UTF encodings.
        index: A file of record offsets, which is built if it is missing. It gives `len`, `ds[i]` and a full shuffle.
        on_error: Bad data raises `DataError`. With "skip" it is dropped and logged.
        max_record_bytes: A larger line is bad data, and is never read into memory.
        **options: `exclude`, `storage_options`, `retries`, `cache_dir` and `cache_size`, as in `Dataset.list_files`.

    >>> from pathlib import Path
    >>> _ = Path("a.txt").write_bytes(b"one\r\n\r\ntwo")
    >>> list(ckptds.read_lines("*.txt"))
    ['one', '', 'two']
    """
    return Dataset(
        reader_stage(ReadLines, Wanted(paths, options), index, max_record_bytes, encoding, on_error=on_error)
    )


def read_jsonl(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    index: PathName | None = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[FileOptions],
) -> Dataset:
    r"""The JSON value on each line of some files. Blank lines are passed over.

    Args:
        paths: A path, a glob, a URL, or a list of them.
        encoding: The text encoding. A byte order mark decides among the UTF encodings.
        index: A file of record offsets, which is built if it is missing. It gives `len`, `ds[i]` and a full shuffle.
        on_error: Bad data raises `DataError`. With "skip" it is dropped and logged.
        max_record_bytes: A larger line is bad data, and is never read into memory.
        **options: `exclude`, `storage_options`, `retries`, `cache_dir` and `cache_size`, as in `Dataset.list_files`.

    >>> from pathlib import Path
    >>> _ = Path("a.jsonl").write_text('{"text": "hi"}\n\n[1, null]\n')
    >>> list(ckptds.read_jsonl("a.jsonl"))
    [{'text': 'hi'}, [1, None]]
    """
    return Dataset(
        reader_stage(ReadJsonl, Wanted(paths, options), index, max_record_bytes, encoding, on_error=on_error)
    )


def read_json(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[FileOptions],
) -> Dataset:
    """The items of some files that each hold one JSON array. Items are parsed one at a time, so a file may be huge.

    Args:
        paths: A path, a glob, a URL, or a list of them.
        encoding: The text encoding. A byte order mark decides among the UTF encodings.
        on_error: Bad data raises `DataError`. With "skip" it is dropped and logged.
        max_record_bytes: A larger item is bad data, and is never read into memory.
        **options: `exclude`, `storage_options`, `retries`, `cache_dir` and `cache_size`, as in `Dataset.list_files`.

    >>> from pathlib import Path
    >>> _ = Path("a.json").write_text('[{"text": "hi"}, {"text": "ho"}]')
    >>> list(ckptds.read_json("a.json"))
    [{'text': 'hi'}, {'text': 'ho'}]
    """
    return Dataset(ReadJson(Wanted(paths, options), max_record_bytes, encoding, on_error=on_error))


def read_csv(
    paths: Paths,
    *,
    delimiter: str | None = None,
    skip_rows: int = 0,
    column_names: Sequence[str] | None = None,
    quoting: bool | Literal["strict"] = True,
    types: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    index: PathName | None = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[FileOptions],
) -> Dataset[dict[str, Any]]:
    r"""Each row of some CSV files as a dict, keyed by that file's header.

    Args:
        paths: A path, a glob, a URL, or a list of them.
        delimiter: By default, each file's first rows decide among commas, semicolons, tabs and bars.
        skip_rows: The number of lines above the table.
        column_names: The keys, for files that have no header.
        quoting: With `False`, quotes are plain text. With "strict", they join lines even where each looks like a row.
        types: Maps columns to `int`, `float`, `bool` or a numpy type of one of those kinds. Other values are `str`.
        encoding: The text encoding. A byte order mark decides among the UTF encodings.
        index: A file of record offsets, which is built if it is missing. It gives `len`, `ds[i]` and a full shuffle.
        on_error: Bad data raises `DataError`. With "skip" it is dropped and logged.
        max_record_bytes: A larger row is bad data, and is never read into memory.
        **options: `exclude`, `storage_options`, `retries`, `cache_dir` and `cache_size`, as in `Dataset.list_files`.

    >>> from pathlib import Path
    >>> _ = Path("a.csv").write_text('label,text\n1,"two\nlines"\n')
    >>> list(ckptds.read_csv("a.csv", types={"label": int}))
    [{'label': 1, 'text': 'two\nlines'}]
    """
    named = {"column_names": column_names, "quoting": quoting, "on_error": on_error}
    return Dataset(
        reader_stage(
            ReadCsv, Wanted(paths, options), index, max_record_bytes, encoding, delimiter, skip_rows, types, **named
        )
    )


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    index: bool = False,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[FileOptions],
) -> Dataset[dict[str, Any]]:
    """Each row of some Parquet files as a dict of Python values.

    Args:
        paths: A path, a glob, a URL, or a list of them. A folder stands for the table in it, as Spark and Dask write
            one, and its subfolders such as `label=3/` become columns.
        columns: The columns to read, if not all.
        index: `True` gives `ds[i]` and a full shuffle, from the footers. A row then costs up to a row group's decoding.
        on_error: Bad data raises `DataError`. With "skip" it is dropped and logged.
        max_record_bytes: A row group whose average row is larger is bad data.
        **options: `exclude`, `storage_options`, `retries`, `cache_dir` and `cache_size`, as in `Dataset.list_files`.

    >>> import pyarrow, pyarrow.parquet
    >>> pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2], "text": ["a", "b"]}), "a.parquet")
    >>> ds = ckptds.read_parquet("a.parquet", columns=["text"])
    >>> len(ds), list(ds)
    (2, [{'text': 'a'}, {'text': 'b'}])
    """
    if index not in (True, False, None):
        raise TypeError(f"read_parquet: index must be True or False, since footers need no side file, not {index!r}")
    reader = ReadParquet(Wanted(paths, options, is_table_file), max_record_bytes, columns, on_error=on_error)
    return Dataset(ByIndex.of(reader) if index else reader)


def read_tfrecord(
    paths: Paths,
    *,
    index: PathName | None = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[FileOptions],
) -> Dataset[bytes]:
    """Each record of some TFRecord files as `bytes`, with its checksums verified. See also `parse_example`.

    Args:
        paths: A path, a glob, a URL, or a list of them.
        index: A file of record offsets, which is built if it is missing. It gives `len`, `ds[i]` and a full shuffle.
        on_error: Bad data raises `DataError`. With "skip" it is dropped and logged.
        max_record_bytes: A larger record is bad data, and is never read into memory.
        **options: `exclude`, `storage_options`, `retries`, `cache_dir` and `cache_size`, as in `Dataset.list_files`.

    >>> from pathlib import Path
    >>> _ = Path("a.tfrecord").write_bytes(bytes.fromhex("020000000000000078270b34686913d60856"))
    >>> list(ckptds.read_tfrecord("a.tfrecord"))
    [b'hi']
    """
    return Dataset(reader_stage(ReadTfrecord, Wanted(paths, options), index, max_record_bytes, on_error=on_error))


def read_tar(
    paths: Paths,
    *,
    index: PathName | None = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[FileOptions],
) -> Dataset[dict[str, Any]]:
    """The samples of some WebDataset archives: adjacent files whose names agree up to the first dot.

    A sample is a dict with that shared name as `__key__`, and each file's `bytes` under its extension in lower case.

    Args:
        paths: A path, a glob, a URL, or a list of them.
        index: A file of record offsets, which is built if it is missing. It gives `len`, `ds[i]` and a full shuffle.
        on_error: Bad data raises `DataError`. With "skip" it is dropped and logged.
        max_record_bytes: A larger sample is bad data, and is never read into memory.
        **options: `exclude`, `storage_options`, `retries`, `cache_dir` and `cache_size`, as in `Dataset.list_files`.

    >>> import io, tarfile
    >>> with tarfile.open("a.tar", "w") as archive:
    ...     for name, data in {"cat.txt": b"meow", "cat.cls": b"3"}.items():
    ...         member = tarfile.TarInfo(name)
    ...         member.size = len(data)
    ...         archive.addfile(member, io.BytesIO(data))
    >>> list(ckptds.read_tar("a.tar"))
    [{'__key__': 'cat', 'txt': b'meow', 'cls': b'3'}]
    """
    return Dataset(reader_stage(ReadTar, Wanted(paths, options), index, max_record_bytes, on_error=on_error))


def read_records(
    paths: Paths,
    parse: Parse,
    *,
    index: PathName | None = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Unpack[FileOptions],
) -> Dataset:
    """The records of some files in a format of your own.

    Args:
        paths: A path, a glob, a URL, or a list of them.
        parse: `parse(file, offset)` gets a decompressed binary file that stands at `offset`: 0, or an offset that it
            gave earlier. It yields `(record, next_offset)` up to the end of the file, where `next_offset` is where that
            record ends. For a bad record it yields a `DataError` as the record. If it raises, the file is damaged.
        index: A file of record offsets, which is built if it is missing. It gives `len`, `ds[i]` and a full shuffle.
        on_error: Bad data raises `DataError`. With "skip" it is dropped and logged.
        max_record_bytes: The most that `parse` may ask for in one `file.read`.
        **options: `exclude`, `storage_options`, `retries`, `cache_dir` and `cache_size`, as in `Dataset.list_files`.

    >>> def parse(file, offset):
    ...     while length := file.read(1):
    ...         yield file.read(length[0]), file.tell()
    >>> from pathlib import Path
    >>> _ = Path("a.bin").write_bytes(bytes([2]) + b"hi" + bytes([3]) + b"you")
    >>> list(ckptds.read_records("a.bin", parse))
    [b'hi', b'you']
    """
    return Dataset(reader_stage(ReadRecords, Wanted(paths, options), index, max_record_bytes, parse, on_error=on_error))


def read_tokens(
    paths: Paths,
    length: int | None,
    dtype: DTypeLike | None = None,
    *,
    offset: int | None = None,
    on_error: OnError = "raise",
    **options: Unpack[FileOptions],
) -> Dataset:
    """Rows of tokens, with random access. A row never spans two files, and local files are memory-mapped.

    Args:
        paths: A path, a glob, a URL, or a list of them.
        length: The number of tokens in a row. For Megatron's files, `None` yields the documents instead.
        dtype: The type of bare tokens. Flat `.npy` files, llm.c's shards and Megatron's `.bin` files with their `.idx`
            give their own.
        offset: The size in bytes of a header before bare tokens.
        on_error: Bad data raises `DataError`. With "skip" it is dropped and logged.
        **options: `exclude`, `storage_options`, `retries`, `cache_dir` and `cache_size`, as in `Dataset.list_files`.

    >>> np.arange(7, dtype="uint16").tofile("a.bin")
    >>> ds = ckptds.read_tokens("a.bin", 3, "uint16")
    >>> len(ds), ds[1]
    (2, array([3, 4, 5], dtype=uint16))
    """
    stage = ReadTokens(Wanted(paths, options), length, dtype, offset=offset, on_error=on_error)
    stage.check_first_file()
    return Dataset(stage)
