"""A Parquet table that is a folder, as Spark, Dask and `pyarrow.dataset` write and read it."""

import re
from typing import Any
from urllib.parse import unquote

from ckptds.storage.paths import Files, base_name, shown

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,10}")


def is_table_file(relative: str) -> bool:
    return not any(name.startswith(("_", ".")) for name in relative.split("/"))


def refuse_writers_files(paths: Files) -> None:
    """A glob also matches what a writer leaves beside the table. Some of that is Parquet, and would repeat rows."""
    unfinished = [path for path in paths if "/_temporary/" in path]
    extras = [path for path in paths if base_name(path) in ("_metadata", "_SUCCESS")]
    if extras := extras + (unfinished if len(unfinished) < len(paths) else []):
        raise ValueError(f"{shown(extras[0])} is no part of the table. Give the table's folder in place of a glob.")


def folder_columns(paths: Files) -> dict[str, dict[str, Any]]:
    """For each file below folders such as `label=3/`, those values. A column holds ints if all its values are such."""
    texts = {path: _named_values(paths.relative(number) or "") for number, path in enumerate(paths)}
    numeric: dict[str, bool] = {}
    for values in texts.values():
        for name, text in values.items():
            fits = text is None or (bool(_INTEGER.fullmatch(text)) and -(2**31) <= int(text) < 2**31)
            numeric[name] = numeric.get(name, True) and fits

    def typed(name: str, text: str | None) -> Any:
        return int(text) if text is not None and numeric[name] else text

    return {path: {name: typed(name, values.get(name)) for name in numeric} for path, values in texts.items()}


def _named_values(relative: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in relative.split("/")[:-1] if "=" in folder)
    return {unquote(name): None if text == _NULL else unquote(text) for name, text in pairs}
