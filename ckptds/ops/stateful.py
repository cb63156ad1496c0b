"""`from_stateful`: another library's iterator as a source."""

import copy
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ckptds.core import checks
from ckptds.core.context import Context
from ckptds.core.cursor import END, Cursor, Run, saved_or
from ckptds.core.extras import require_extra
from ckptds.core.foreign import Stateful
from ckptds.core.layout import Kind, Snapshot
from ckptds.core.nest import copied, is_structure, is_torch_tensor, like
from ckptds.core.snapshot import Foreign
from ckptds.core.stage import Role, Stage, arg
from ckptds.errors import CorruptBlobError, MismatchError, NotSerializableError

_TAKEN: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The live objects that factories have made. One that is handed over again would go on from where it was left."""


class FromStateful(Stage):
    op = "from_stateful"
    layout = {"index": Kind.COUNT, "state": Kind.FOREIGN}
    factory: Callable[[], Any] = arg(checks.function, Role.FUNCTION)
    identity: Any = arg(checks.plain)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return _StatefulCursor(self, ctx, state)

    def portable(self) -> dict[str, Any]:
        raise NotSerializableError("a foreign iterator belongs to one process. Save a plain state, and rebuild it.")

    def make(self) -> Stateful:
        made = self.factory()
        try:
            source = Stateful(made)
        except TypeError as error:
            raise TypeError(f"from_stateful: {error}. For a plain iterable use from_generator.") from error
        if _TAKEN.get(id(source.owner)) is source.owner:
            raise ValueError(
                f"from_stateful: the factory must make a new {type(source.owner).__name__} at each call, but returned "
                "one that has been used. Build it inside the function."
            )
        if type(source.owner).__weakrefoffset__:
            _TAKEN[id(source.owner)] = source.owner
        return source


class _StatefulCursor(Cursor[FromStateful]):
    """Keeps the foreign state from before the latest element, and on a restore reads that element again.

    Libraries disagree about a state saved after a pass's last element: some end there, and some begin the next epoch.
    A state from before it always lies within the pass.
    """

    source: Stateful | None = None

    def start(self, state: Snapshot) -> None:
        self.index, self.state = saved_or(state, 0, Foreign.of("from_stateful", None))
        self.source = self.stage.make()
        if self.index:
            self.source.set_state(_rebuilt(self.state.get(), _thawed))
            if next(self.source, END) is END:
                raise MismatchError(
                    f"cannot restore: from_stateful's iterator has ended before element {self.index - 1}, which the "
                    "checkpoint had read. Its data has changed, or its own state methods lose elements."
                )

    def run(self) -> Run:
        assert self.source
        self.source.begin_pass()
        while True:
            state = _rebuilt(self.source.get_state(), _frozen)
            if (element := next(self.source, END)) is END:
                return
            self.index, self.state = self.index + 1, Foreign.of("from_stateful", state)
            yield _rebuilt(element, _detached)

    def snapshot(self) -> Snapshot:
        return self.index, self.state

    def release(self) -> None:
        if self.source:
            self.source.close()


class TorchTensor(NamedTuple):
    """A tensor in a foreign state, such as a generator's, in a form that the codec takes."""

    dtype: str
    device: str
    shape: tuple[int, ...]
    data: Any


def _rebuilt(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """New containers of the same types, around `leaf` of everything else."""
    if isinstance(value, dict):
        new = copy.copy(value)
        for key, item in value.items():
            new[key] = _rebuilt(item, leaf)
        return new
    if type(value) is list:
        return [_rebuilt(item, leaf) for item in value]
    if is_structure(value) and not _is_frozen_tensor(value):
        return like(value, [_rebuilt(item, leaf) for item in value])
    return leaf(value)


def _is_frozen_tensor(value: Any) -> bool:
    """By name, since a named tuple comes out of a blob with a class of its own."""
    return type(value).__name__ == TorchTensor.__name__ and getattr(value, "_fields", None) == TorchTensor._fields


def _detached(value: Any) -> Any:
    try:
        return copied(value)
    except TypeError:  # An open file, a lock or the like.
        return value


def _frozen(value: Any) -> Any:
    if not is_torch_tensor(value):
        return _detached(value)
    torch = sys.modules["torch"]
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
    data = flat.view(torch.uint8).numpy() if value.numel() else np.empty(0, np.uint8)
    return TorchTensor(str(value.dtype).removeprefix("torch."), value.device.type, tuple(value.shape), data)


def _thawed(value: Any) -> Any:
    if not _is_frozen_tensor(value):
        return _detached(value)
    torch = require_extra("torch", "torch", "a foreign state that holds a tensor")
    try:
        dtype = vars(torch)[value.dtype]
        if not isinstance(dtype, torch.dtype):
            raise TypeError
        data = torch.from_numpy(value.data.copy())
        tensor = (data.view(dtype) if len(data) else torch.empty(0, dtype=dtype)).reshape(value.shape)
        device = torch.device(value.device)
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError):
        raise CorruptBlobError("cannot restore: a tensor in the state of from_stateful is malformed.") from None
    return tensor.to(device)
