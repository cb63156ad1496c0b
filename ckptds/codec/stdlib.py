"""Dates, times, decimals and paths as lists of plain fields, and back."""

import datetime
import decimal
import functools
import pathlib
from typing import Any

from ckptds.codec.envelope import UnsupportedBlobError
from ckptds.codec.tags import Refusal

_MICROSECOND = datetime.timedelta(microseconds=1)
# Our own, so that neither the text nor the errors depend on the calling thread's context.
_DECIMALS = decimal.Context(capitals=1, traps=[decimal.InvalidOperation])
PATH_TYPES = {kind.__name__: kind for kind in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}


def date_fields(value: datetime.date) -> list[Any]:
    return [value.year, value.month, value.day]


def time_fields(value: datetime.time | datetime.datetime) -> list[Any]:
    return [value.hour, value.minute, value.second, value.microsecond, value.fold, describe_zone(value.tzinfo)]


def datetime_fields(value: datetime.datetime) -> list[Any]:
    return date_fields(value) + time_fields(value)


def timedelta_fields(value: datetime.timedelta) -> list[Any]:
    return [value.days, value.seconds, value.microseconds]


def decimal_fields(value: decimal.Decimal) -> list[Any]:
    return [_DECIMALS.to_sci_string(value)]


def path_fields(value: pathlib.PurePath) -> list[Any]:
    return [type(value).__name__, str(value)]


def build_path(fields: list[Any]) -> pathlib.PurePath:
    match fields:
        case [str(kind), str(text)] if kind in PATH_TYPES:
            return PATH_TYPES[kind](text)
    raise Refusal("a path is not a known class and a string")


def build_date(fields: list[Any]) -> datetime.date:
    year, month, day = fields
    return datetime.date(year, month, day)


def build_time(fields: list[Any]) -> datetime.time:
    hour, minute, second, microsecond, fold, zone = fields
    return datetime.time(hour, minute, second, microsecond, build_zone(zone), fold=fold)


def build_datetime(fields: list[Any]) -> datetime.datetime:
    return datetime.datetime.combine(build_date(fields[:3]), build_time(fields[3:]))


def build_timedelta(fields: list[Any]) -> datetime.timedelta:
    days, seconds, microseconds = fields
    return datetime.timedelta(days, seconds, microseconds)


def build_decimal(fields: list[Any]) -> decimal.Decimal:
    match fields:
        case [str(text)]:
            return decimal.Decimal(text, _DECIMALS)
    raise Refusal("a decimal is not a string")


def describe_zone(zone: Any) -> Any:
    if zone is None:
        return None
    if type(zone) is datetime.timezone:
        offset = zone.utcoffset(None)
        name = zone.tzname(None)
        return [offset // _MICROSECOND] + ([] if name == datetime.timezone(offset).tzname(None) else [name])
    import zoneinfo

    if type(zone) is zoneinfo.ZoneInfo and zone.key in _zone_keys():
        return zone.key
    raise Refusal(f"its time zone {zone!r} is neither a datetime.timezone nor a named ZoneInfo. Use astimezone")


def build_zone(description: Any) -> datetime.tzinfo | None:
    match description:
        case None:
            return None
        case [int(offset)]:
            return datetime.timezone(offset * _MICROSECOND)
        case [int(offset), str(name)]:
            return datetime.timezone(offset * _MICROSECOND, name)
        case str(key):
            import zoneinfo

            if key not in _zone_keys():  # ZoneInfo turns its key into a path and a module name.
                raise UnsupportedBlobError(
                    f"the blob names the time zone {key[:60]!r}. To read it, run: pip install --upgrade tzdata"
                )
            return zoneinfo.ZoneInfo(key)
    raise Refusal("a time zone is neither an offset nor a name")


@functools.cache
def _zone_keys() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()
