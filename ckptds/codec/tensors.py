"""One array as a blob."""

import functools
from typing import Any

import numpy as np

from ckptds.codec.arrays import Array, is_dense
from ckptds.codec.dtypes import DType
from ckptds.codec.envelope import BytesLike, seal, seal_pieces, unseal
from ckptds.codec.packing import INLINE_SIZE
from ckptds.codec.values import pack_pieces, pack_value, unpack_value
from ckptds.errors import CorruptBlobError

# For a small array, packing and unpacking what precedes its bytes costs more than all the rest. Programs use few
# shapes, so we remember those heads: by dtype and shape for writing, and by the length of the body for reading.
_CACHED_HEADS = 1024
_layouts: dict[int, tuple[bytes, DType, tuple[int, ...]]] = {}


def serialize_tensor(array: Any) -> bytes:
    """Return `array`, or anything that `numpy.asarray` makes one of, as a blob for `parse_tensor`.

    Arrays with the same dtype, shape and values give the same bytes, however they lie in memory.

    >>> parse_tensor(serialize_tensor(np.arange(3, dtype=np.int16)), np.int16)
    array([0, 1, 2], dtype=int16)

    Raises:
        NotSerializableError: The array would not come back the same, as when it has a mask or holds functions.
    """
    if not isinstance(array, np.ndarray):
        array = _as_array(array)
    if type(array) is np.ndarray and _has_cached_head(array):
        return seal("tensor", _head(array.dtype, array.shape) + array.tobytes())
    return seal_pieces("tensor", pack_pieces(array))


def parse_tensor(blob: BytesLike, out_type: Any = None) -> Array:
    """Return a new, writable array from a blob that `serialize_tensor` made, or `encode` made of an array.

    Args:
        blob: Any bytes-like object.
        out_type: The dtype to insist on; nothing is converted. `str` and `bytes` match strings of any width.

    Raises:
        TypeError: The array is not of `out_type`.
        CorruptBlobError: The blob is damaged, holds no array, or is from a newer format.

    >>> parse_tensor(serialize_tensor(np.float32([1, 2])), np.float32)
    array([1., 2.], dtype=float32)
    """
    body = unseal(blob, "tensor", "value")
    layout = _layouts.get(len(body))
    if layout is not None and body[: len(layout[0])] == layout[0]:
        head, dtype, shape = layout
        array: Array = np.ndarray(shape, dtype, body, len(head)).copy()
    else:
        array = _unpack_array(body)
    if out_type is not None and not _matches(array, out_type):
        wanted = out_type.__name__ if isinstance(out_type, type) else out_type
        raise TypeError(f"the tensor has dtype {array.dtype}, not {wanted}. Leave out_type out, and use astype.")
    return array


def _as_array(value: object) -> Array:
    array = np.asarray(value)
    if array.dtype.kind == "O" and not array.ndim and not isinstance(value, int):
        raise TypeError(f"serialize_tensor takes an array, not {type(value).__name__}. Use ckptds.codec.encode.")
    if array.dtype.kind in "SU" and not isinstance(value, np.generic):
        objects = np.asarray(value, dtype=object)
        if objects.tolist() != array.tolist():  # Fixed-width strings drop trailing NULs, and make text of numbers.
            return objects
    return array


def _has_cached_head(array: Array) -> bool:
    dtype = array.dtype
    # Equality of dtypes, on which the cache rests, overlooks metadata.
    return array.nbytes <= INLINE_SIZE and is_dense(dtype) and dtype.metadata is None and dtype.kind not in "mM"


@functools.lru_cache(maxsize=_CACHED_HEADS)
def _head(dtype: DType, shape: tuple[int, ...]) -> bytes:
    blank = np.zeros(shape, dtype)
    packed = pack_value(blank)
    return packed[: len(packed) - blank.nbytes]


def _unpack_array(body: memoryview) -> Array:
    array = unpack_value(body)
    if type(array) is not np.ndarray:
        raise CorruptBlobError(
            f"expected a tensor, but the blob holds a value of type {type(array).__name__}. "
            "Open it with ckptds.codec.decode."
        )
    if _has_cached_head(array):
        if len(_layouts) >= _CACHED_HEADS:
            _layouts.clear()
        head = _head(array.dtype, array.shape)
        _layouts[len(head) + array.nbytes] = head, array.dtype, array.shape
    return array


def _matches(array: Array, out_type: Any) -> bool:
    dtype, wanted = array.dtype, np.dtype(out_type)
    if wanted.kind in "US" and not wanted.itemsize:
        text, kinds = (str, "UT") if wanted.kind == "U" else (bytes, "S")
        return dtype.kind in kinds or (dtype.kind == "O" and all(isinstance(item, text) for item in array.flat))
    # A scalar type, unlike a dtype, says nothing of byte order or of a time's unit.
    return dtype == wanted or (isinstance(out_type, type) and dtype.type is wanted.type)
