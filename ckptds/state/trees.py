"""Named values that have no state methods, such as JAX pytrees: taking one apart, and rebuilding it from a template."""

import dataclasses
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import numpy as np

from ckptds.common.extras import is_a
from ckptds.common.messages import show
from ckptds.elements.nest import is_torch_tensor
from ckptds.errors import MismatchError
from ckptds.state.jax_arrays import JaxArray, is_jax_array, thawed_array
from ckptds.state.overlaps import Claims
from ckptds.state.standins import NODE, StandIn, children_of_node, is_stand_in, revived

_LEAVES = frozenset({type(None), bool, int, float, str, bytes, np.ndarray, Counter, defaultdict, deque})


def is_nnx(value: Any) -> bool:
    """Flax's NNX objects change in place, as torch's do, but through functions rather than methods."""
    return any(is_a(value, "flax.nnx", name) for name in ("Pytree", "Object"))  # Older versions have only the second.


def _tree_of(value: Any) -> Any:
    return sys.modules["flax.nnx"].state(value) if is_nnx(value) else value


def _split(value: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """A container's children by key, and what makes another of its type. None for a leaf."""
    kind = type(value)
    if kind in _LEAVES:
        return None
    if kind in (dict, OrderedDict):
        return value, kind
    if kind is list:
        return dict(enumerate(value)), lambda new: list(new.values())
    if kind is tuple:
        return dict(enumerate(value)), lambda new: tuple(new.values())
    if _is_named_tuple(value):
        return dict(zip(value._fields, value, strict=True)), lambda new: tuple.__new__(
            kind, map(new.get, value._fields)
        )
    return children_of_node(value)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _is_node(container: Any) -> bool:
    return type(container) not in (dict, OrderedDict, list, tuple) and not _is_named_tuple(container)


def dismantled(value: Any) -> Any:
    """The tree, with stand-ins for the nodes that only a template can rebuild."""
    if (split := _split(value := _tree_of(value))) is None:
        return value
    children = {key: dismantled(child) for key, child in split[0].items()}
    if _is_node(value):
        return StandIn(NODE, children)
    return value if all(children[key] is child for key, child in split[0].items()) else split[1](children)


def _leaves(value: Any) -> Iterator[Any]:
    if (split := _split(_tree_of(value))) is None:
        yield value
    else:
        for child in split[0].values():
            yield from _leaves(child)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic)


def _is_from_jax(value: Any) -> bool:
    return is_jax_array(value) or type(value).__name__ == "ShapeDtypeStruct"


class Rebuilder:
    """Makes saved trees in the image of templates. Nothing that exists changes until `writes` are called.

    Each library's habit is kept: a tree with JAX arrays is made anew, and any other is filled in place as far as its
    containers and arrays allow, so that an optimizer goes on pointing at its parameters.
    """

    def __init__(self) -> None:
        self.writes: list[Callable[[], object]] = []
        self.warnings: list[str] = []
        self._filled: set[int] = set()
        self._claims = Claims()
        self._in_place = True
        self._is_a_models = False
        """The tree has a module's `state_dict()`."""

    def note_module(self, module: Any, state: Mapping[str, Any]) -> None:
        """A torch module is to load this state, which no tree may then overwrite."""
        torch = sys.modules["torch"]
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            saved = state.get(name)
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_torch_tensor(saved)
            if is_plain and cast(Any, saved).shape == tensor.shape and cast(Any, saved).dtype == tensor.dtype:
                self._claims.add(tensor, saved)

    def tree(self, name: str, template: Any, saved: Any) -> Any:
        if template is None:
            return revived(saved)
        self._in_place, self._is_a_models = not any(map(_is_from_jax, _leaves(template))), False
        return self._part(repr(name), template, saved)

    def _part(self, path: str, template: Any, saved: Any) -> Any:
        if is_nnx(template):
            state = self._part(path, _tree_of(template), saved)
            self.writes.append(partial(sys.modules["flax.nnx"].update, template, state))
            return template
        split = _split(template)
        is_node = type(saved) is StandIn and saved.stands_for == NODE
        if split is None:
            if template is not None and is_node:
                raise _mismatch(path, f"is a {type(template).__name__}", "a dataclass or a pytree node")
            return self._leaf(path, template, saved)
        children, make = split
        strict = is_node or type(template) not in (dict, OrderedDict, list, tuple)
        strict = strict or any(map(_is_array, _leaves(template)))
        stored = _split(saved.content) if is_node else None if is_stand_in(saved) else _split(saved)
        if stored is None or _family(template) != _family(saved):
            if strict:
                raise _mismatch(path, f"is a {type(template).__name__}", f"a {type(saved).__name__} there")
            return self._revived(path, saved)
        children, kept = _without_added(template, children, stored[0])
        has_grown = (
            self._in_place and type(template) in (dict, OrderedDict, list) and children.keys() <= stored[0].keys()
        )
        self._is_a_models |= hasattr(template, "_metadata")
        if strict and stored[0].keys() != children.keys() and not has_grown:
            ours = [key for key in children if key not in stored[0]]
            theirs = [key for key in stored[0] if key not in children]
            raise _mismatch(
                path,
                f"has the keys {show(ours)}" if ours else "lacks keys",
                f"{show(theirs)} instead" if theirs else "none of them",
            )
        new = kept | {
            key: self._part(path + (key if is_node else f"[{key!r}]"), children.get(key), child)
            for key, child in stored[0].items()
        }
        mutable = isinstance(template, dict | list) or (
            dataclasses.is_dataclass(template) and not template.__dataclass_params__.frozen  # type: ignore[union-attr]
        )
        if mutable and self._claim(template):
            self.writes.append(partial(_refill, template, make(new)))
            return template
        return make(new)

    def _leaf(self, path: str, template: Any, saved: Any) -> Any:
        # An array that JAX placed by default stays free to follow its operands.
        placed = _is_from_jax(template) and getattr(template, "committed", True)
        sharding = template.sharding if placed else None
        found = saved if type(saved) is JaxArray else self._revived(path, saved, is_torch_tensor(template))
        if _is_array(template) and (shape := tuple(getattr(found, "shape", ()))) != tuple(template.shape):
            raise _mismatch(path, f"has the shape {list(template.shape)}", f"the shape {list(shape)}")
        if type(found) is JaxArray:
            return thawed_array(found, sharding)
        if placed and is_jax_array(found):
            return sys.modules["jax"].device_put(found, sharding)
        if is_torch_tensor(template) and is_torch_tensor(found):
            return self._tensor(path, template, found)
        if type(template) is type(found) is np.ndarray:
            fits = self._in_place and template.dtype == found.dtype and template.flags.writeable
            if fits and self._claims.add(template, found):
                self.writes.append(partial(np.copyto, template, found))
                return template
        elif type(template) is type(found) and isinstance(found, dict | set | deque) and self._claim(template):
            self.writes.append(partial(_refill, template, found))
            return template
        return found

    def _tensor(self, path: str, template: Any, found: Any) -> Any:
        if found.layout != template.layout:
            raise _mismatch(path, f"has the layout {template.layout}", f"the layout {found.layout}")
        # A total that began as `torch.tensor(0)` is replaced. Weights are held by others, who would not notice that.
        if found.dtype != template.dtype and (template.requires_grad or self._is_a_models):
            raise _mismatch(path, f"has the dtype {template.dtype}", f"the dtype {found.dtype}")
        if self._in_place and found.dtype == template.dtype and self._claims.add(template, found):
            self.writes.append(partial(_copy_tensor, template, found))
            return template
        return found.to(template.device)

    def _claim(self, container: Any) -> bool:
        """Whether to fill it in place. One that appears twice, as in `train = validation = []`, is filled once."""
        if not self._in_place or id(container) in self._filled:
            return False
        self._filled.add(id(container))
        return True

    def _revived(self, path: str, saved: Any, on_host: bool = False) -> Any:
        if _has_node(saved):
            self.warnings.append(
                f"the checkpoint has a dataclass or a pytree node in {path}, where this program has none yet, so it "
                "comes back as a dict. Begin with one in that place, or keep such values as dicts or named tuples."
            )
        return revived(saved, on_host=on_host)


def _without_added(
    template: Any, children: dict[Any, Any], stored: dict[Any, Any]
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Attributes of a dataclass that are no fields come and go. Returns the templates, and the attributes to keep."""
    if not dataclasses.is_dataclass(template) or _is_registered_with_jax(template):
        return children, {}
    fields = {f".{field.name}" for field in dataclasses.fields(template)}
    templates = {key: child for key, child in children.items() if key in fields}
    for key in stored.keys() - fields:  # A parameter is filled in place, since an optimizer holds it.
        templates[key] = children[key] if getattr(children.get(key), "requires_grad", False) else None
    return templates, {key: child for key, child in children.items() if key not in templates}


def _is_registered_with_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and not jax.tree_util.all_leaves([value])


def _has_node(saved: Any) -> bool:
    if type(saved) is StandIn and saved.stands_for == NODE:
        return True
    parts = saved.values() if isinstance(saved, dict) else saved if isinstance(saved, list | tuple) else ()
    return any(map(_has_node, parts))


def _family(container: Any) -> type:
    if _is_node(container) or type(container) is StandIn:
        return StandIn
    return object if _is_named_tuple(container) else dict if isinstance(container, dict) else type(container)


def _copy_tensor(target: Any, source: Any) -> None:
    with sys.modules["torch"].no_grad():  # A detached sparse tensor would not pass the values on.
        target.copy_(source)


def _refill(target: Any, source: Any) -> None:
    if dataclasses.is_dataclass(target):
        for name in {*(field.name for field in dataclasses.fields(target)), *getattr(source, "__dict__", ())}:
            setattr(target, name, getattr(source, name))
    else:
        target.clear()
        (target.extend if isinstance(target, list | deque) else target.update)(source)


def _mismatch(path: str, ours: str, theirs: str) -> MismatchError:
    return MismatchError(
        f"cannot restore: {path} {ours}, but the checkpoint has {theirs}. Build it as the saved run did, or put None "
        "in its place to get it as it was saved."
    )
