"""`from_stateful`: another library's iterator as a source."""

import copy
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from ckptds.common import checks
from ckptds.common.foreign import Stateful
from ckptds.common.lazy import lazy
from ckptds.elements.nest import copied, is_structure, is_torch_tensor, like
from ckptds.elements.tensors import frozen_tensor, is_frozen_tensor, thawed_tensor
from ckptds.errors import CheckpointWarning, MismatchError, NotSerializableError
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import END, Cursor, Run, saved_or
from ckptds.kernel.layout import Kind, Snapshot
from ckptds.kernel.snapshot import Foreign
from ckptds.kernel.stage import Role, Stage, arg
from ckptds.kernel.witness import CannotCheckError, Recorder
from ckptds.ops.spares import Spares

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

    @lazy
    def epochs(self) -> set[tuple[int, ...]]:
        """The first two epochs in which the stage has been opened."""
        return set()

    def begin(self, ctx: Context, state: Snapshot) -> Stateful:
        spares = Spares.of(ctx)
        if spares.wants(self, ctx):  # The first is for the real run, in case the factory can give no second.
            spares.leave(self, ctx, self.make(ctx))
        source: Stateful = spares.take(self, ctx, state) or self.make(ctx)
        if len(self.epochs) < 2 and not Recorder.of(ctx).is_check:
            self.epochs.add(ctx.epoch_key)
            if len(self.epochs) == 2 and _is_at_its_first_epoch(source.made):
                warnings.warn(
                    f"from_stateful: its {type(source.made).__name__} has set_epoch, but is made anew at epoch 0 for "
                    "every pass, so a shuffle in it gives the same order each time. Use Dataset.by_epoch(lambda epoch: "
                    "Dataset.from_stateful(lambda: make(epoch))), with a make that calls set_epoch(epoch).",
                    CheckpointWarning,
                    stacklevel=2,
                )
        return source

    def make(self, ctx: Context) -> Stateful:
        made = self.factory()
        try:
            source = Stateful(made)
        except TypeError as error:
            raise TypeError(f"from_stateful: {error}. For a plain iterable use from_generator.") from error
        if _TAKEN.get(id(source.owner)) is source.owner:
            if Recorder.of(ctx).is_check:
                raise CannotCheckError
            raise ValueError(
                f"from_stateful: the factory must make a new {type(source.owner).__name__} at each call, but returned "
                "one that has been used. Build it inside the function."
            )
        if type(source.owner).__weakrefoffset__:
            _TAKEN[id(source.owner)] = source.owner
        return source


def _is_at_its_first_epoch(made: Any) -> bool:
    """Whether the object, or the dataset or the sampler of a loader, has `set_epoch` and has not been given one."""
    holders = [made, *(getattr(made, "__dict__", {}).get(name) for name in ("dataset", "sampler"))]
    return any(hasattr(type(each), "set_epoch") and not getattr(each, "epoch", 0) for each in holders)


class _StatefulCursor(Cursor[FromStateful]):
    """Keeps the foreign state from before the latest element, and on a restore reads that element again.

    Libraries disagree about a state saved after a pass's last element: some end there, and some begin the next epoch.
    A state from before it always lies within the pass.
    """

    source: Stateful | None = None

    def start(self, state: Snapshot) -> None:
        self.index, self.state = saved_or(state, 0, Foreign.of("from_stateful", None))
        self.source = self.stage.begin(self.ctx, state)
        if self.index:
            self.source.set_state(_rebuilt(self.state.get(), _thawed))
            if next(self.source, END) is END:
                raise MismatchError(
                    f"cannot restore: from_stateful's iterator has ended before element {self.index - 1}, which the "
                    "checkpoint had read. Its data has changed, or its own state methods lose elements. Bring back "
                    "the data, or get there without those methods: advance a new iterator to the saved position."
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


def _rebuilt(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """New containers of the same types, around `leaf` of everything else."""
    if isinstance(value, dict):
        new = copy.copy(value)
        for key, item in value.items():
            new[key] = _rebuilt(item, leaf)
        return new
    if type(value) is list:
        return [_rebuilt(item, leaf) for item in value]
    if is_structure(value) and not is_frozen_tensor(value):
        return like(value, [_rebuilt(item, leaf) for item in value])
    return leaf(value)


def _detached(value: Any) -> Any:
    try:
        return copied(value)
    except TypeError:  # An open file, a lock or the like.
        return value


def _frozen(value: Any) -> Any:
    return frozen_tensor(value) if is_torch_tensor(value) else _detached(value)


def _thawed(value: Any) -> Any:
    return thawed_tensor(value) if is_frozen_tensor(value) else _detached(value)
