"""numpy dtypes as plain values, and back without handing numpy anything unchecked."""

import functools
import re
from typing import Any, TypeAlias

import numpy as np

from ckptds.codec.envelope import UnsupportedBlobError
from ckptds.codec.tags import Refusal

DType: TypeAlias = "np.dtype[Any]"

MAX_DTYPE_DEPTH = 32
_MAX_ITEMSIZE = 2**31 - 1

_COMMON_NAMES = {char: np.dtype(char).str for char in "?bBhHiIlLqQefdFD"}
_NUMPY_NAME = re.compile(
    r"\|(b1|i1|u1|O|[SV][0-9]{1,10})|[<>]([iuf][248]|c8|c16|U[0-9]{1,10}"
    r"|[mM]8(\[([1-9][0-9]{0,9})?([YMWDhms]|[munpfa]s)\])?)"
)
_LONG_DOUBLE_NAME = re.compile(r"([<>])([fc])[0-9]{1,2}/[0-9]{1,3}")
_ML_NAME = re.compile(r"([<>|])ml_dtypes\.([a-z0-9_]{1,40})")


def describe_dtype(dtype: DType, depth: int = 0) -> Any:
    """Return a string, or for a composite dtype a dict, from which `build_dtype` makes an equal dtype."""
    if depth > MAX_DTYPE_DEPTH:
        raise Refusal(f"its dtype is nested more than {MAX_DTYPE_DEPTH} deep")
    if dtype.metadata:
        raise Refusal("its dtype has metadata. Drop it with array.view(array.dtype.str)")
    if dtype.isbuiltin == 1 and dtype.char in _COMMON_NAMES:
        return _COMMON_NAMES[dtype.char]
    _check_width(dtype)
    if dtype.subdtype is not None:
        return {"base": describe_dtype(dtype.subdtype[0], depth + 1), "shape": list(dtype.subdtype[1])}
    if dtype.names is not None:
        return _describe_record(dtype, depth)
    if dtype.kind == "T":
        return _describe_strings(dtype)
    return _name(dtype)


def _describe_record(dtype: Any, depth: int) -> dict[str, Any]:
    if dtype.type not in (np.void, np.record):
        raise Refusal(f"its dtype lays fields over {dtype.type.__name__}. View it as one or the other")
    fields = []
    for name in dtype.names:
        field, offset, *title = dtype.fields[name]
        if title and not isinstance(title[0], str):
            raise Refusal(f"the title of its field {name!r} is not a string")
        fields.append([str(name), describe_dtype(field, depth + 1), offset, *map(str, title)])
    return {
        "fields": fields,
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
        "record": dtype.type is np.record,
    }


def _describe_strings(dtype: Any) -> dict[str, Any]:
    if not hasattr(dtype, "na_object"):
        return {"coerce": dtype.coerce}
    if type(dtype.na_object) not in (type(None), float, str):
        raise Refusal(f"its dtype marks missing strings with {dtype.na_object!r}. Use None, NaN or a string")
    return {"coerce": dtype.coerce, "na_object": dtype.na_object}


def _name(dtype: DType) -> str:
    if dtype.type.__module__ == "ml_dtypes":
        return f"{dtype.str[0]}ml_dtypes.{dtype.type.__name__}"
    if dtype.type in (np.longdouble, np.clongdouble):
        # Platforms use the same size for different formats; the width of the mantissa tells them apart.
        return f"{dtype.str}/{np.finfo(np.longdouble).nmant}"
    if dtype.type.__module__ != "numpy" or not _NUMPY_NAME.fullmatch(dtype.str):
        raise Refusal(f"its dtype {dtype} is neither numpy's nor ml_dtypes'. Convert it with astype")
    return dtype.str


def build_dtype(description: Any, depth: int = 0) -> DType:
    if depth > MAX_DTYPE_DEPTH:
        raise Refusal(f"a dtype is nested more than {MAX_DTYPE_DEPTH} deep")
    match description:
        case str() if len(description) < 64:
            return _build_named(description)
        case {"base": base, "shape": shape}:
            return _check_width(np.dtype((build_dtype(base, depth + 1), checked_shape(shape))))
        case {"fields": list(fields), "itemsize": int(itemsize), "aligned": bool(aligned), "record": bool(record)}:
            dtype = _check_width(_build_record(fields, itemsize, aligned, depth))
            return np.dtype((np.record, dtype)) if record else dtype
        case {"coerce": bool(), "na_object": None | float() | str()} if depth == 0:
            return _build_strings(description)
        case {"coerce": bool()} if depth == 0 and len(description) == 1:
            return _build_strings(description)
    raise Refusal("a dtype is not described in a known way")


def _check_width(dtype: DType) -> DType:
    """Refuse what numpy would loop over, for as long as a shape says, with no bytes to bound the loop."""
    if not dtype.itemsize and (dtype.hasobject or (dtype.subdtype is not None and 0 not in dtype.shape)):
        raise Refusal("a dtype has a field of no width that holds objects or a subarray")
    return dtype


def checked_shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is not list or len(shape) > 64:
        raise Refusal("a shape is not a list of at most 64 sizes")
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**63:
            raise Refusal("a shape holds something that is not a size")
    return tuple(shape)


def _build_record(fields: list[Any], itemsize: int, aligned: bool, depth: int) -> DType:
    layout: Any = {"names": [], "formats": [], "offsets": [], "titles": [], "itemsize": itemsize}
    for field in fields:
        match field:
            case [str(name), description, int(offset), *titles] if list(map(type, titles)) in ([], [str]):
                title = titles[0] if titles else None
            case _:
                raise Refusal("a field is not a name, a dtype and an offset")
        dtype = build_dtype(description, depth + 1)
        if not 0 <= offset <= offset + dtype.itemsize <= itemsize <= _MAX_ITEMSIZE:
            raise Refusal("a field lies outside its record")
        for key, value in (("names", name), ("formats", dtype), ("offsets", offset), ("titles", title)):
            layout[key].append(value)
    built: DType = np.dtype(layout, align=aligned)
    return built


def _build_strings(options: dict[str, Any]) -> DType:
    if not hasattr(np.dtypes, "StringDType"):
        raise UnsupportedBlobError("the blob holds an array of StringDType. To read it, upgrade to numpy 2.")
    return np.dtypes.StringDType(**options)


@functools.lru_cache(maxsize=256)
def _build_named(name: str) -> DType:
    dtype: Any
    if _NUMPY_NAME.fullmatch(name):
        dtype = np.dtype(name)
    elif match := _LONG_DOUBLE_NAME.fullmatch(name):
        dtype = np.dtype(match[1] + {"f": "g", "c": "G"}[match[2]])
        if _name(dtype) != name:
            raise UnsupportedBlobError(
                f"the blob holds long doubles as {name}, and this platform has {_name(dtype)}. "
                "Convert them to float64 on the platform that wrote them."
            )
    elif match := _ML_NAME.fullmatch(name):
        dtype = _ml_dtype(match[2])
        if dtype.str[0] != match[1]:
            dtype = dtype.newbyteorder(match[1])
    else:
        raise Refusal(f"{name!r} is not a dtype")
    if dtype.itemsize < 0 or _name(dtype) != name:  # numpy 1 lets a size overflow
        raise Refusal(f"{name!r} is not a dtype")
    return dtype  # type: ignore[no-any-return]


def _ml_dtype(name: str) -> DType:
    missing = f"the blob holds {name} numbers. To read it, run: pip install --upgrade ml_dtypes"
    try:
        import ml_dtypes
    except ImportError:
        raise UnsupportedBlobError(missing) from None
    scalar = vars(ml_dtypes).get(name)
    if not (isinstance(scalar, type) and issubclass(scalar, np.generic)):
        raise UnsupportedBlobError(missing)
    return np.dtype(scalar)
