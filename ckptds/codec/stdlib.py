"""Dates, times, decimals and named tuples as lists of plain fields, and back."""

import collections
import datetime
import decimal
import functools
from typing import Any

from ckptds.codec.envelope import UnsupportedBlobError
from ckptds.codec.tags import MAX_NAMED_TUPLE_FIELDS, Refusal

_MICROSECOND = datetime.timedelta(microseconds=1)
# Our own, so that neither the text nor the errors depend on the calling thread's context.
_DECIMALS = decimal.Context(capitals=1, traps=[decimal.InvalidOperation])


def date_fields(value: datetime.date) -> list[Any]:
    return [value.year, value.month, value.day]


def time_fields(value: datetime.time | datetime.datetime) -> list[Any]:
    return [value.hour, value.minute, value.second, value.microsecond, value.fold, _describe_zone(value.tzinfo)]


def datetime_fields(value: datetime.datetime) -> list[Any]:
    return date_fields(value) + time_fields(value)


def timedelta_fields(value: datetime.timedelta) -> list[Any]:
    return [value.days, value.seconds, value.microseconds]


def decimal_fields(value: decimal.Decimal) -> list[Any]:
    return [_DECIMALS.to_sci_string(value)]


def build_date(fields: list[Any]) -> datetime.date:
    year, month, day = fields
    return datetime.date(year, month, day)


def build_time(fields: list[Any]) -> datetime.time:
    hour, minute, second, microsecond, fold, zone = fields
    return datetime.time(hour, minute, second, microsecond, _build_zone(zone), fold=fold)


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


def _describe_zone(zone: Any) -> Any:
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


def _build_zone(description: Any) -> datetime.tzinfo | None:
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


@functools.lru_cache(maxsize=512)
def named_tuple_type(name: str, fields: tuple[str, ...]) -> Any:
    if len(fields) > MAX_NAMED_TUPLE_FIELDS:
        raise Refusal(f"a named tuple has more than {MAX_NAMED_TUPLE_FIELDS} fields")
    if not all(type(word) is str and len(word) <= 255 for word in (name, *fields)):
        raise Refusal("a named tuple's name or fields are not strings of at most 255 characters")
    try:
        made = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]
        if made._fields == fields:
            return made
    except (ValueError, SyntaxError):
        pass
    raise Refusal("a named tuple's name or fields are not identifiers")
