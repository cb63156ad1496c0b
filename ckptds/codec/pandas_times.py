"""pandas' `Timestamp` and `Timedelta`, which is what pyarrow makes of nanoseconds, as plain fields and back."""

import datetime
import importlib
from typing import Any

import numpy as np

from ckptds.codec import stdlib
from ckptds.codec.envelope import UnsupportedBlobError
from ckptds.codec.tags import Refusal


def is_pandas_time(kind: type) -> bool:
    return kind.__name__ in ("Timestamp", "Timedelta") and kind.__module__.partition(".")[0] == "pandas"


def time_fields(value: Any) -> list[Any]:
    count = value.asm8
    ticks, unit = int(count.view("int64")), np.datetime_data(count.dtype)[0]
    if isinstance(value, datetime.timedelta):
        return ["Timedelta", ticks, unit, None]
    zone = getattr(value.tzinfo, "zone", None)  # Before version 3, pandas takes its zones from pytz.
    return ["Timestamp", ticks, unit, zone or stdlib.describe_zone(value.tzinfo)]


def build_time(fields: list[Any]) -> Any:
    match fields:
        case ["Timedelta", int(ticks), "s" | "ms" | "us" | "ns" as unit, None]:
            return _pandas().Timedelta(np.timedelta64(ticks, unit))
        case ["Timestamp", int(ticks), "s" | "ms" | "us" | "ns" as unit, zone]:
            time = _pandas().Timestamp(np.datetime64(ticks, unit))
            return time if zone is None else time.tz_localize(datetime.UTC).tz_convert(stdlib.build_zone(zone))
    raise Refusal("a time of pandas is not a class, a count, a unit and a zone")


def _pandas() -> Any:
    try:
        return importlib.import_module("pandas")
    except ImportError:
        raise UnsupportedBlobError("the blob holds a time of pandas. To read it, run: pip install pandas") from None
