"""What a sampler or an `IterableDataset` carries from one epoch into the next."""

import io
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch

from ckptds.codec.values import pack_value, unpack_value
from ckptds.elements.tensors import is_frozen_tensor, thawed_tensor
from ckptds.errors import CorruptBlobError, NotSerializableError
from ckptds.identity.content import content_digest
from ckptds.integrations.torch.dataloader.attributes import DATA, MUTABLE, NoFactoryError, frozen, is_data, thawed
from ckptds.integrations.torch.dataloader.generators import is_generator
from ckptds.integrations.torch.dataloader.reachable import reachable
from ckptds.parallel.weight import weigh

Values: TypeAlias = dict[str, bytes]
"""Attributes by a path such as `.generator`. Each is a packed pair: which object it is, and its value."""
Digests: TypeAlias = dict[str, str]
Start: TypeAlias = tuple[Digests, Values, str, str]

FAR = "+"
"""The holder of what is no attribute."""
_MAX_DEPTH = 4
_MAX_COPIED = 64 << 20
"""The first value of a larger attribute is not kept. If it is ever needed, the digest of the order will tell."""
_REBUILT = ("_sampler_list",)
"""Lightning's wrapper of a sampler fills this anew in each epoch."""


class Memory:
    """The attributes of `root`, and of the iterables inside it, that have changed since the loader was made.

    Generators and the number given to `set_epoch` always count, since a new process may start with others. So do far
    generators, which `root` reaches through helper objects or names in its code, once a sampler has drawn from them.
    """

    def __init__(self, root: Any, dataset: Any) -> None:
        self._root, self._dataset = root, dataset
        self._others = SimpleNamespace(**{"items": root} if type(root) in (list, np.ndarray, torch.Tensor) else {})
        """What is no attribute: a sampler that is only its indices, and generators that are further away."""
        near = {id(value) for _, _, value in self._attributes() if is_data(value)}
        found = reachable(root, stops_at=lambda each: each is not root and self._is_apart(each))
        self._far = {
            path.replace(".", "/"): each for path, each in found if is_generator(each) and id(each) not in near
        }
        self.set_up_objects: dict[str, Any] = {}
        """What a resumed program has put in attributes for the restored epoch, until that has been drawn again."""
        self._objects = [self.mutables()]
        """The attributes' objects when the loader was made, and then when it was first used."""
        self._first = self.digests()
        self.first_values = self._packed({path for path, _, value in self._attributes() if weigh(value) < _MAX_COPIED})
        self.origin = content_digest({path: found for path, found in self._first.items() if _name(path) != "rank"})
        """Equal on two ranks whose samplers began alike, so that one's memory serves the other."""
        self.far_origin = content_digest([frozen(each) for each in self._far.values()])
        for name, each in self._far.items() if dataset is None else ():  # No one sees when an IterableDataset draws.
            self._adopt(name, frozen(each))

    def digests(self) -> Digests:
        return {path: content_digest(frozen(value)) for path, _, value in self._attributes() if is_data(value)}

    def changes(self, since: Digests) -> Values:
        return self._packed({path for path, digest in self.digests().items() if since.get(path) != digest})

    def take(self) -> Values:
        self._note_first_use()
        return self._packed(self.always()) | self.changes(self._first)

    def always(self) -> set[str]:
        return {path for path, _, value in self._attributes() if is_generator(value) or is_epoch(path)}

    def start(self) -> Start:
        return self._first, self.first_values, self.origin, self.far_origin

    def start_as(self, start: Start) -> None:
        """For the copy of a loader, whose sampler has been made as the original's was."""
        self._first, self.first_values, self.origin, self.far_origin = start

    def go_back_to(self, taken: Mapping[str, bytes]) -> None:
        """Undo every change since `take` gave this, also in attributes that it had left out as unchanged."""
        changed = {path for path, digest in self.digests().items() if self._first.get(path) != digest} - set(taken)
        for path, holder, _ in list(self._attributes()):
            if path in changed and path not in self._first:
                del vars(holder)[_name(path)]
        self.apply({path: value for path, value in self.first_values.items() if path in changed} | dict(taken))

    def apply(self, values: Mapping[str, bytes]) -> None:
        self._note_first_use()
        for name, each in self._far.items():
            if f"{FAR}.{name}" in values:
                self._adopt(name, frozen(each))
        now, holders = self._packed(set(values)), dict(self._all_holders())
        for path, packed in values.items():
            prefix, _, name = path.rpartition(".")
            if prefix in holders and now.get(path) != packed:
                try:
                    number, stored = unpack_value(packed)
                    attributes = vars(holders[prefix])
                    attributes[name] = thawed(stored, attributes.get(name), self._own_object(path, number))
                except NoFactoryError:
                    continue
                except (TypeError, ValueError, LookupError, RuntimeError, OverflowError, AttributeError) as error:
                    raise CorruptBlobError(f"cannot restore: the state's value of {name} does not fit.") from error

    def iterators(self) -> dict[str, Any]:
        """Attributes that have a position which cannot be read, such as `itertools.cycle`."""
        return {
            _name(path): value
            for path, _, value in self._attributes()
            if hasattr(type(value), "__next__") and not hasattr(value, "__dict__")
        }

    def held(self) -> set[int]:
        """The ids of the objects of which a state would have a change: attributes, and their parts."""
        as_at_first = {path for path, digest in self.digests().items() if self._first.get(path) == digest}
        saved = self.take().keys() | (as_at_first & self.first_values.keys())
        values = [value for path, _, value in self._attributes() if path in saved]
        return {id(part) for value in values for _, part in reachable(value)}

    def shared_by_copies(self) -> list[Any]:
        """The attributes that are neither data nor iterables with a memory, such as files and models."""
        holders = {id(holder) for _, holder in self._all_holders()}
        return [value for _, _, value in self._attributes() if not is_data(value) and id(value) not in holders]

    @contextmanager
    def drawing(self) -> Iterator[Values]:
        """Around a draw of the sampler. Afterwards the result has the earlier states of the far generators it moved."""
        before = {name: frozen(each) for name, each in self._far.items() if not hasattr(self._others, name)}
        moved: Values = {}
        yield moved
        for name, state in before.items():
            if content_digest(state) != content_digest(frozen(self._far[name])):
                moved[f"{FAR}.{name}"] = self._adopt(name, state)

    def _adopt(self, name: str, state: Any) -> bytes:
        setattr(self._others, name, self._far[name])
        self._first.setdefault(path := f"{FAR}.{name}", content_digest(state))
        self.first_values.setdefault(path, packed := pack_value((None, state)))
        return packed

    def _packed(self, paths: set[str]) -> Values:
        values = {}
        for path, _, value in self._attributes():
            if path in paths and is_data(value):
                with suppress(NotSerializableError):  # `Unsaved` warns if it matters.
                    values[path] = pack_value((self._number_of(path, value), frozen(value)))
        return values

    # A restore fills an object in place only if the saved run had changed that very object. If it had put another in
    # its place, as in `sampler.indices = everything[:n]`, the program may still need the first one as it was.

    def mutables(self) -> dict[str, Any]:
        return {path: value for path, _, value in self._attributes() if issubclass(type(value), MUTABLE)}

    def _note_first_use(self) -> None:
        if len(self._objects) == 1:
            made = self._objects[0]
            self._objects.append({path: each for path, each in self.mutables().items() if each is not made.get(path)})

    def _number_of(self, path: str, value: Any) -> int | None:
        return next((n for n, objects in enumerate(self._objects) if path in objects and objects[path] is value), None)

    def _own_object(self, path: str, number: int | None) -> Any:
        if path in self.set_up_objects:
            return self.set_up_objects[path]
        return None if number is None else self._objects[number].get(path)

    def _attributes(self) -> Iterator[tuple[str, Any, Any]]:
        for prefix, holder in self._all_holders():
            for name, value in list(vars(holder).items()):
                if value is not self._dataset and name not in _REBUILT and not name.startswith("__"):
                    yield f"{prefix}.{name}", holder, value

    def _all_holders(self) -> Iterator[tuple[str, Any]]:
        yield from self._holders(self._root, "", 0)
        yield FAR, self._others

    def _is_apart(self, value: Any) -> bool:
        """A map-style dataset's generators are seeded for each sample, and a model or another loader has its own."""
        apart = torch.nn.Module, torch.utils.data.DataLoader, torch.utils.data.Dataset
        return value is self._dataset or (issubclass(type(value), apart) and not _is_holder(value))

    def _holders(self, value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
        if depth > _MAX_DEPTH or (depth and value is self._dataset):
            return
        if type(value) in (list, tuple, dict):
            items = value if isinstance(value, dict) else range(len(value))
            if value and _is_holder(value[next(iter(items))]):
                for key in items:
                    yield from self._holders(value[key], f"{path}[{key}]", depth + 1)
        elif _is_holder(value):
            yield path, value
            for name, part in list(vars(value).items()):
                yield from self._holders(part, f"{path}.{name}", depth + 1)


def is_far_generator(path: str) -> bool:
    return path.startswith(FAR) and _name(path) != "items"


def is_epoch(path: str) -> bool:
    return _name(path) in ("epoch", "_epoch")


def epoch_in(values: Mapping[str, bytes]) -> int | None:
    """The number that `set_epoch` was given, if it is among these."""
    for path in filter(is_epoch, values):
        with suppress(TypeError, ValueError, OverflowError):
            _, value = unpack_value(values[path])
            return int(thawed_tensor(value) if is_frozen_tensor(value) else value)
    return None


def _name(path: str) -> str:
    return path.rpartition(".")[2]


def _is_holder(value: Any) -> bool:
    kind = type(value)
    if issubclass(
        kind, (*DATA, *weakref.ProxyTypes, io.IOBase, torch.nn.Module, torch.utils.data.DataLoader)
    ) or not hasattr(value, "__dict__"):
        return False
    if issubclass(kind, torch.utils.data.Dataset):
        return issubclass(kind, torch.utils.data.IterableDataset) or "_sampler" in vars(value)
    return hasattr(kind, "__next__") or (hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__"))
