"""The value of a sampler's attribute in a form that the codec takes, and the way back into the attribute."""

from collections import Counter, OrderedDict, defaultdict, deque
from itertools import islice
from typing import Any

import numpy as np
import torch

from ckptds.elements.tensors import frozen_tensor
from ckptds.integrations.torch.dataloader.generators import get_state, is_generator, kind_of, new_generator, set_state
from ckptds.state.standins import StandIn, revived, stand_in

_CONTAINERS = (list, tuple, dict, OrderedDict, Counter, defaultdict, deque)
"""Those that are looked into. Their subclasses, such as configs, are not."""
MUTABLE = (list, Counter, defaultdict, deque, set, np.ndarray, torch.Tensor)
"""Those that are filled in place. A plain dict is not, since it is often the program's config."""
DATA = (bool, int, float, str, bytes, type(None), tuple, dict, np.generic, *MUTABLE)
_GENERATOR = "ckptds generator"
"""Leads a triple, with the kind of generator and its state."""
_OWN_FACTORY = "ckptds defaultdict"
"""Leads a pair, with the items of a `defaultdict` whose factory cannot be stored."""
_MAX_DEPTH = 4
_MAX_ITEMS = 256
"""The items of a longer container are taken to be like its first."""


class NoFactoryError(Exception):
    """The program has yet to make that `defaultdict`, and so will make it anew."""


def is_data(value: Any) -> bool:
    if issubclass(type(value), torch.Tensor):
        is_lazy = torch.nn.parameter.is_lazy(value)
        return value.layout is torch.strided and not (is_lazy or value.is_meta or value.is_nested or value.is_quantized)
    return issubclass(type(value), DATA) or is_generator(value)


def frozen(value: Any) -> Any:
    """Tensors inside containers are left as they are, and so cannot be stored: they may be a model's, or the data."""
    return frozen_tensor(value) if isinstance(value, torch.Tensor) else _frozen(value, _MAX_DEPTH)


def _frozen(value: Any, depth: int) -> Any:
    kind = type(value)
    if not _needs_freezing(value, depth):
        return value
    if is_generator(value):
        return _GENERATOR, kind_of(value), get_state(value)
    if kind in (Counter, defaultdict, deque):
        if (found := stand_in(value)) is NotImplemented:
            return _OWN_FACTORY, _frozen(dict(value), depth)
        return found if kind is Counter else StandIn(found.stands_for, _frozen(found.content, depth + 1))
    if isinstance(value, dict):
        return kind((key, _frozen(item, depth - 1)) for key, item in value.items())
    return kind(_frozen(item, depth - 1) for item in value)


def _needs_freezing(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind not in _CONTAINERS or depth <= 0:
        return is_generator(value)
    items = islice(value.values() if isinstance(value, dict) else value, 1 if len(value) > _MAX_ITEMS else None)
    return kind in (Counter, defaultdict, deque) or any(_needs_freezing(item, depth - 1) for item in items)


def thawed(stored: Any, old: Any, target: Any) -> Any:
    """The value to follow `old`. If it can, that is `target`, filled in place, since the program may hold it too."""
    new = _completed(revived(stored), old)
    return target if _fill(target, new) else new


def _completed(new: Any, old: Any) -> Any:
    """With the generators and factories that `old` has in the same places."""
    tag = new[0] if type(new) is tuple and new and type(new[0]) is str else None
    if tag == _GENERATOR:
        generator = old if is_generator(old) and kind_of(old) == new[1] else new_generator(new[1])
        set_state(generator, new[2])
        return generator
    if tag == _OWN_FACTORY:
        if type(old) is not defaultdict:
            raise NoFactoryError
        return defaultdict(old.default_factory, _completed(new[1], old))
    if isinstance(new, dict):
        olds = old if isinstance(old, dict) else {}
        for key, item in new.items():
            new[key] = _completed(item, olds.get(key))
    elif type(new) in _CONTAINERS and any(type(item) in _CONTAINERS for item in new):
        before = iter(old if type(old) in (list, tuple, deque) else ())
        items = [_completed(item, next(before, None)) for item in new]
        return deque(items, new.maxlen) if type(new) is deque else type(new)(items)
    return new


def _fill(old: Any, new: Any) -> bool:
    kind = type(old)
    if kind is not type(new) or kind not in MUTABLE or (kind is deque and old.maxlen != new.maxlen):
        return False
    if kind in (torch.Tensor, np.ndarray):
        is_writable = old.flags.writeable if kind is np.ndarray else 0 not in old.stride()
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not is_writable:
            return False
        (old.detach() if kind is torch.Tensor else old)[...] = new
    else:
        old.clear()
        (old.extend if kind in (list, deque) else old.update)(new)
    return True
