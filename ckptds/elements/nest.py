"""Nested elements. Tuples, named tuples and dicts are structure; all else is a leaf."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ckptds.common.extras import is_a

_IMMUTABLE = frozenset({int, float, str, bytes, bool, complex, type(None), range})


def is_structure(value: Any) -> bool:
    return type(value) is tuple or isinstance(value, dict) or (isinstance(value, tuple) and hasattr(value, "_fields"))


def is_torch_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")


def like(template: Any, children: Iterable[Any]) -> Any:
    """A structure of the template's type and keys that holds `children`."""
    if isinstance(template, dict):
        items = zip(template, children, strict=False)
        return OrderedDict(items) if isinstance(template, OrderedDict) else dict(items)
    return tuple(children) if type(template) is tuple else type(template)._make(children)


def children_of(structure: Any) -> Iterable[Any]:
    children: Iterable[Any] = structure.values() if isinstance(structure, dict) else structure
    return children


def keys_of(structure: Any) -> Iterable[Any]:
    return structure if isinstance(structure, dict) else range(len(structure))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not is_structure(value):
        return function(value)
    return like(value, [map_leaves(function, child) for child in children_of(value)])


def leaves_of(value: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """Every leaf with the keys that lead to it."""
    if not is_structure(value):
        return [(path, value)]
    return [found for key in keys_of(value) for found in leaves_of(value[key], (*path, key))]


def leaf_name(path: tuple[Any, ...]) -> str:
    return "element" + "".join(f"[{key!r}]" for key in path)


def map_columns(
    function: Callable[[tuple[Any, ...], Sequence[Any]], Any], elements: Sequence[Any], path: tuple[Any, ...] = ()
) -> Any:
    """One element of the structure that `elements` share, whose leaves are `function(path, their leaves there)`."""
    first = elements[0]
    uniform = len(set(map(type, elements))) == 1
    if not is_structure(first):
        if uniform or not any(map(is_structure, elements)):
            return function(path, elements)
    elif (uniform or all(_outline(other) == _outline(first) for other in elements)) and (
        len(set(map(len, elements))) == 1
    ):
        keys = keys_of(first)
        if not isinstance(first, dict) or all(other.keys() == first.keys() for other in elements):
            return like(first, [map_columns(function, [e[key] for e in elements], (*path, key)) for key in keys])
    other = next(other for other in elements if _outline(other) != _outline(first))
    raise ValueError(f"{leaf_name(path)} is {_outline(first)} in one element and {_outline(other)} in another")


def _outline(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict with keys {sorted(value, key=repr)}"
    return f"a {type(value).__name__} of {len(value)}" if is_structure(value) else "a leaf"


def copied(value: Any, *, objects: bool = True) -> Any:
    """A copy that shares nothing mutable with `value`.

    With `objects=False`, instances of other classes are shared unless they say how to copy themselves: a foreign source
    may hand out handles to things far too large to copy.
    """
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray or kind is np.memmap:
        return copy.deepcopy(np.asarray(value)) if value.dtype.hasobject else np.array(value, order="C")
    if isinstance(value, np.generic):
        return value.copy() if kind is np.void else value
    if kind is list:
        if _IMMUTABLE.issuperset(map(type, value)):
            return value.copy()
        return [copied(item, objects=objects) for item in value]
    if kind is dict or (isinstance(value, tuple) and is_structure(value)):
        return like(value, [copied(child, objects=objects) for child in children_of(value)])
    if is_torch_tensor(value):  # `deepcopy` of one row would copy the whole tensor that it is a view of.
        return value.detach().clone()
    if objects or isinstance(value, dict | set | bytearray) or hasattr(kind, "__deepcopy__"):
        return copy.deepcopy(value)
    return value
