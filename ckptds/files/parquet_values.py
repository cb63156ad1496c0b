"""From a batch of Arrow to rows of Python values, including the times that `datetime` cannot hold."""

import datetime
from typing import Any

import numpy as np

_NANOSECOND_YEARS = range(1678, 2262)


def rows_of(batch: Any) -> list[dict[str, Any]]:
    try:
        rows: list[dict[str, Any]] = batch.to_pylist()
    except (ValueError, OverflowError):
        columns = [list(map(_value, column)) for column in batch.columns]
        rows = [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]
    return rows


def _value(scalar: Any) -> Any:
    """A time past the year 9999, or with nanoseconds where pandas is missing, becomes one of numpy's."""
    from pyarrow import types

    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        kind = scalar.type
        if types.is_timestamp(kind):
            return np.datetime64(scalar.value, kind.unit)
        if types.is_date32(kind):
            return np.datetime64(scalar.value, "D")
        if types.is_duration(kind) or types.is_time(kind):
            return np.timedelta64(scalar.value, kind.unit)
        if types.is_dictionary(kind):
            return _value(scalar.value)
        if types.is_struct(kind):
            return {name: _value(field) for name, field in scalar.items()}
        if types.is_map(kind):
            return [(_value(pair[0]), _value(pair[1])) for pair in scalar.values]
        if types.is_nested(kind):
            return list(map(_value, scalar.values))
        raise


def unwrapped(fine: Any, coarse: Any) -> Any:
    """Read as nanoseconds, an INT96 time outside their range wraps around. `coarse` is it in microseconds."""
    if isinstance(coarse, dict):
        return {name: unwrapped(value, coarse[name]) if name in coarse else value for name, value in fine.items()}
    if isinstance(coarse, list | tuple):
        return type(coarse)(map(unwrapped, fine, coarse))
    if isinstance(coarse, datetime.datetime) and coarse.year in _NANOSECOND_YEARS:
        return fine
    return coarse


def decoded_size(batch: Any) -> int:
    """About the bytes that a batch's rows take, where each row has its own copy of a dictionary's value."""
    from pyarrow import types

    decoded = (each.dictionary_decode() if types.is_dictionary(each.type) else each for each in batch.columns)
    return sum(column.nbytes for column in decoded)
