"""A JAX array in a form that the codec takes, and back."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckptds.codec.streaming import Index, LazyBytes
from ckptds.codec.tags import Refusal
from ckptds.common.extras import is_a, require_extra
from ckptds.errors import CorruptBlobError, MismatchError


class JaxArray(NamedTuple):
    """The name and the fields are part of the format. `data` is the bytes in C order, as a flat uint8 array."""

    dtype: Any
    weak_type: bool
    shape: tuple[int, ...]
    data: Any


def is_jax_array(value: Any) -> bool:
    return is_a(value, "jax", "Array")


def frozen_array(array: Any) -> JaxArray:
    """A way for a `Stream` to read the array a part at a time."""
    if not array.is_fully_addressable:
        if not array.is_fully_replicated:
            raise Refusal("this JAX array is sharded over several hosts. Save it with Orbax: ckptds.integrations.orbax")
        array = array.addressable_data(0)
    data = LazyBytes(array.shape, array.dtype.itemsize, partial(_part_of_jax_array, array))
    return JaxArray(array.dtype, bool(array.weak_type), tuple(array.shape), data)


def _part_of_jax_array(array: Any, index: Index) -> Any:
    """`array[index]` on the host, put together from the shards that hold it, with no traffic between devices."""
    whole = (*index, *[slice(None)] * (array.ndim - len(index)))
    wanted = [
        range(n)[at if isinstance(at, slice) else slice(at, at + 1)] for at, n in zip(whole, array.shape, strict=True)
    ]
    part = np.empty([len(each) for each in wanted], array.dtype)
    for shard in array.addressable_shards:
        held = [range(n)[at] for at, n in zip(shard.index, array.shape, strict=True)]
        both = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(wanted, held, strict=True)]
        if shard.replica_id == 0 and all(both):
            # On an accelerator an array keeps the host copy that is made of it, so that is made of a short-lived one.
            on_cpu = shard.device.platform == "cpu"
            source = np.asarray(shard.data)[_within(held, both)] if on_cpu else shard.data[_within(held, both)].copy()
            part[_within(wanted, both)] = np.asarray(source)
    return part


def _within(outer: list[range], inner: list[range]) -> tuple[slice, ...]:
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner, strict=True))


def host_array(stored: JaxArray) -> Any:
    try:
        if not isinstance(stored.dtype, np.dtype):
            raise TypeError
        return stored.data.view(stored.dtype).reshape(stored.shape)
    except (TypeError, ValueError, AttributeError):
        raise CorruptBlobError("cannot restore: a JAX array is malformed.") from None


def thawed_array(stored: JaxArray, sharding: Any) -> Any:
    jax, host = import_jax(), host_array(stored)
    if jax.dtypes.canonicalize_dtype(host.dtype) != host.dtype:
        raise MismatchError(
            f"cannot restore: the checkpoint has a JAX array of {host.dtype}, which JAX would now narrow. "
            'Call jax.config.update("jax_enable_x64", True) first.'
        )
    if stored.weak_type:  # It decides the type of products with narrower arrays. Only a Python number makes one.
        weak = jax.numpy.full(host.shape, np.zeros((), host.dtype).item())
        host = weak.at[...].set(host) if weak.dtype == host.dtype else host
    return jax.device_put(host, sharding)


def import_jax() -> Any:
    return require_extra("jax", "orbax", "restoring a JAX array")
