"""What training states hold beyond the codec's own types: tensors, JAX arrays and keys, and a few containers.

Each is stored as a named tuple of plain values. Only the types that are listed here are ever made from one.
"""

import contextlib
import dataclasses
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ckptds.codec.dtypes import build_dtype
from ckptds.codec.tags import Refusal
from ckptds.common.extras import require_extra
from ckptds.elements.nest import is_torch_tensor
from ckptds.elements.tensors import frozen_tensor, is_frozen_tensor, thawed_tensor
from ckptds.errors import CheckpointError, CorruptBlobError
from ckptds.state.jax_arrays import JaxArray, frozen_array, host_array, import_jax, is_jax_array, thawed_array

NODE = "node"
"""The type of a dataclass or a pytree node, whose content is its children by name. Only a template can rebuild it."""
_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{kind.__name__: kind for kind in (int, float, list, dict, set, Counter, deque)},
}
_SMALL_TENSOR = 4096
_NUMPY_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}


class StandIn(NamedTuple):
    """The name and the fields are part of the format."""

    stands_for: str
    content: Any


def is_stand_in(value: Any) -> bool:
    return type(value) in (StandIn, JaxArray) or is_frozen_tensor(value)


def stand_in(value: Any) -> Any:
    """What to store for a value that the codec has no type for, or `NotImplemented`. It copies no array."""
    kind = type(value)
    if kind.__module__ in ("builtins", "numpy"):
        return NotImplemented
    if is_torch_tensor(value):
        return _of_tensor(value)
    if is_jax_array(value):
        return _of_jax_array(value)
    if kind.__module__ == "torch" and kind.__name__ in ("Size", "dtype", "device"):
        return StandIn(f"torch.{kind.__name__}", tuple(value) if isinstance(value, tuple) else str(value))
    if kind is Counter:
        return StandIn("Counter", dict(value))
    if kind is deque:
        return StandIn("deque", {"items": list(value), "maxlen": value.maxlen})
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return StandIn(
            "defaultdict", {"items": dict(value), "factory": getattr(value.default_factory, "__name__", None)}
        )
    if hasattr(value, "state_dict") or (not isinstance(value, tuple | dict) and children_of_node(value)):
        raise Refusal(f"a {kind.__name__} is restored only as a named object: store.save(step, {{name: it, ...}})")
    return NotImplemented


def _of_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise Refusal(
            f"a {type(tensor).__name__} would come back as a plain tensor. Convert it to one, or save a sharded model "
            "with torch.distributed.checkpoint"
        )
    if type(tensor) is torch.nn.Parameter or tensor.requires_grad:
        content = {"data": tensor.detach(), "requires_grad": tensor.requires_grad}
        return StandIn(f"torch.{type(tensor).__name__}", content)
    if tensor.layout is torch.sparse_coo:
        content = {"indices": tensor._indices(), "values": tensor._values(), "size": tuple(tensor.shape)}
        return StandIn("torch.sparse_coo", content | {"is_coalesced": tensor.is_coalesced()})
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise Refusal("a quantized, nested, compressed sparse or meta tensor is not stored. Convert it to a dense one")
    frozen = frozen_tensor(tensor, lazy=True)
    # A fused optimizer needs its state laid out as the parameters are, which may be channels last.
    if tensor.stride() != torch.empty(tensor.shape, device="meta").stride() and _is_dense(
        tensor.shape, tensor.stride()
    ):
        return StandIn("torch.strided", {"data": frozen, "stride": tensor.stride()})
    return frozen


def _is_dense(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """Whether these strides leave no gap and make no two items one."""
    expected = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size != 1 and step != expected:
            return False
        expected *= size
    return expected > 0


def _of_jax_array(array: Any) -> Any:
    jax = sys.modules["jax"]
    if array.is_deleted():
        raise Refusal("this JAX array was donated or deleted. Save the one that the step returned")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return StandIn("jax.key", {"data": jax.random.key_data(array), "impl": str(jax.random.key_impl(array))})
    return frozen_array(array)


def children_of_node(value: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]] | None:
    """For a JAX pytree node or a dataclass: its children by name, and what makes a new one around other children."""
    if jax := sys.modules.get("jax"):
        found, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda each: each is not value)
        if not found or found[0][0]:  # A leaf is found at the empty path.
            children = {jax.tree_util.keystr(path): child for path, child in found}
            return children, lambda new: structure.unflatten([new[name] for name in children])
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None

    def rebuild(new: dict[str, Any]) -> Any:
        made = object.__new__(type(value))
        for name, child in new.items():
            object.__setattr__(made, name.removeprefix("."), child)
        return made

    # `__post_init__` may have added attributes. Those that hold other things than data are made again by it.
    own = getattr(value, "__dict__", {})
    added = [
        name
        for name in own
        if _is_data(own[name]) and not isinstance(getattr(type(value), name, None), cached_property)
    ]
    names = dict.fromkeys([*(field.name for field in dataclasses.fields(value)), *added])
    return {f".{name}": getattr(value, name) for name in names}, rebuild


def _is_data(value: Any, depth: int = 8) -> bool:
    has_factory = type(value) is defaultdict and value.default_factory in _FACTORIES.values()
    if has_factory or type(value) in (list, tuple, dict, set, deque, Counter, OrderedDict):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_is_data(part, depth - 1) for part in parts)
    plain = type(value) in (type(None), bool, int, float, str, bytes, np.ndarray)
    is_dense = is_torch_tensor(value) and str(value.layout) == "torch.strided" and not value.is_meta
    return plain or isinstance(value, np.number | np.bool_) or is_dense or is_jax_array(value)


def revived(value: Any, *, on_host: bool = False) -> Any:
    """A decoded value with what its stand-ins stand for. Its dicts and lists are changed in place.

    `on_host` leaves large torch tensors on the CPU, for an owner that copies them to its device itself.
    """
    if is_frozen_tensor(value):
        return thawed_tensor(value, on_host=on_host and np.size(value.data) > _SMALL_TENSOR)
    if type(value) is JaxArray:
        return thawed_array(value, None)
    if type(value) is StandIn:
        return _made(value.stands_for, revived(value.content, on_host=on_host))
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [revived(item, on_host=on_host) for item in value])
    if type(value) is OrderedDict:
        revived(vars(value))
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, tuple | dict | list):
                value[key] = revived(item, on_host=on_host)
    return value


def _made(stands_for: Any, content: Any) -> Any:
    try:
        return _MAKERS[stands_for](content)
    except CheckpointError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CorruptBlobError(f"cannot restore: a stored {stands_for!r:.60} is malformed or unknown.") from error


def as_numpy(stored: Any) -> Any:
    """A stored tensor or JAX array as numpy sees it, without its library. If numpy lacks its dtype, its bytes."""
    if type(stored) is JaxArray:
        return host_array(stored)
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        if stored.dtype in _NUMPY_DTYPES:
            return stored.data.view(stored.dtype).reshape(stored.shape)
        return stored.data.view(build_dtype(f"<ml_dtypes.{stored.dtype}")).reshape(stored.shape)
    return stored.data


def _torch() -> Any:
    return require_extra("torch", "torch", "restoring a torch value")


def _strided(data: Any, stride: tuple[int, ...]) -> Any:
    if not _is_dense(data.shape, stride):
        raise ValueError
    return data.new_empty_strided(data.shape, stride).copy_(data)


def _torch_dtype(name: str) -> Any:
    dtype = vars(_torch())[name.removeprefix("torch.")]
    if not isinstance(dtype, _torch().dtype):
        raise TypeError
    return dtype


_MAKERS: dict[str, Callable[[Any], Any]] = {
    "Counter": lambda items: Counter(dict(items)),
    "deque": lambda content: deque(content["items"], content["maxlen"]),
    "defaultdict": lambda content: defaultdict(_FACTORIES[content["factory"]], content["items"]),
    "torch.Size": lambda sizes: _torch().Size(sizes),
    "torch.dtype": _torch_dtype,
    "torch.device": lambda name: _torch().device(name),
    "torch.strided": lambda content: _strided(**content),
    "torch.Tensor": lambda content: content["data"].requires_grad_(content["requires_grad"]),
    "torch.Parameter": lambda content: _torch().nn.Parameter(content["data"], content["requires_grad"]),
    "torch.sparse_coo": lambda content: _torch().sparse_coo_tensor(
        *(content[key] for key in ("indices", "values", "size")),
        is_coalesced=content["is_coalesced"],
        check_invariants=True,
    ),
    "jax.key": lambda content: import_jax().random.wrap_key_data(content["data"], impl=content["impl"]),
    NODE: lambda children: {name.removeprefix("."): child for name, child in children.items()},
}
