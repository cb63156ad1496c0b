"""What a cursor is told about its surroundings when it opens."""

from __future__ import annotations

import os
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast

from ckptds.common.sharing import Findings, sharing

if TYPE_CHECKING:
    from ckptds.kernel.changes import Effect
    from ckptds.kernel.chunk import Chunk
    from ckptds.kernel.cursor import Cursor
    from ckptds.kernel.hooks import Hook
    from ckptds.kernel.layout import Snapshot
    from ckptds.kernel.stage import Indices, Stage

Key: TypeAlias = str | int | None
"""Names one input of a stage: None for an only input."""


class Closeable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closeable)


CALLED_BACK = (
    "the iterator was used by its own pipeline's function, or by a signal handler in the middle of a call, and would "
    "have waited for itself. Give the function an iterator of its own. Only save_state and close are safe there."
)


class Resources:
    """What one iterator keeps across epochs and restores, such as worker pools, and closes when it closes."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        """Anything that waits for another thread or process must give up soon after this is set."""
        self.threads: set[int] = set()
        """Those that work for the iterator, and so must never wait for it."""
        self.reader: weakref.ref[Any] | None = None
        """The generator through which elements leave the iterator."""
        self._lock = threading.RLock()
        self._items: dict[object, Closeable] = {}

    def get(self, key: object, make: Callable[[], C]) -> C:
        with self._lock:
            item = self._items.get(key)
            if item is None and not self.closed.is_set():
                item = self._items[key] = make()
        if self.closed.is_set():
            self.close()
            raise ValueError("the iterator is closed")
        return cast(C, item)

    def is_reading(self) -> bool:
        """Whether this thread is in the middle of taking an element from the iterator."""
        reader = self.reader() if self.reader else None
        if reader is None or not reader.gi_running:
            return False
        return any(frame is reader.gi_frame for frame, _ in traceback.walk_stack(None))

    def rest(self) -> None:
        """The stream has ended. Items with a `rest()` method let go of what is cheap to get back."""
        for item in list(self._items.values()):
            if hasattr(item, "rest"):
                item.rest()

    def close(self) -> None:
        self.closed.set()
        while self._items:  # Without the lock, which another thread may have held when this process was forked.
            with suppress(KeyError):
                self._items.popitem()[1].close()


class Restore:
    """What the restore in progress may accept, and what it has to tell the user. Strict again once it is over."""

    def __init__(self, *, adapt: bool = False, verify: bool = True, run: bytes | None = None) -> None:
        self.adapt = adapt
        self.verify = verify
        self.run = run or os.urandom(8)
        """Differs for each start and each restore, but not after an error."""
        self.unseen = ""
        """How the witness shows that some function has changed, when no fingerprint says which."""
        self.edit = ""
        """Which function of this pipeline or an enclosing one has changed. That may explain a replay gone astray."""
        self.remade = False
        """The function that makes the inner datasets now being opened has changed."""
        self.lossy = False
        """A stage whose replay goes astray may drop what it held."""
        self.files_differ = False
        """The descriptions show that some file has changed, which explains other offsets in a replay."""
        self.changes: list[str] = []
        self.warnings: list[str] = []
        self.inner: list[tuple[str, Effect]] = []
        """What has changed in inner datasets, for the stages downstream of their owner to bear."""

    def finish(self) -> None:
        self.adapt = self.remade = self.lossy = self.files_differ = False
        self.edit, self.unseen, self.inner = "", "", []

    def for_worker(self) -> Restore:
        """The same permissions, with nothing to report yet."""
        other = Restore(adapt=self.adapt, run=self.run)
        other.edit, other.unseen, other.remade, other.lossy = self.edit, self.unseen, self.remade, self.lossy
        other.files_differ = self.files_differ
        return other

    def absorb(self, other: Restore) -> None:
        """Take over what a worker has to report."""
        self.changes += other.changes
        self.warnings += other.warnings
        self.inner += other.inner


class Context(NamedTuple):
    resources: Resources
    as_dataset: Callable[[Any], Any]
    """Puts the facade around a stage, for operators that hand datasets to the user."""
    restore: Restore
    epoch: tuple[int, ...] = (0,)
    """The iterator's epoch, then the pass of each enclosing stage that makes several."""
    inner_path: tuple[Any, ...] = ()
    """One item for each inner dataset or part that this one lies in."""
    passes: tuple[int, ...] = ()
    """How many passes each of those enclosing stages makes in all, or -1."""
    nesting: int = 0
    """How many enclosing inner datasets run on workers. Unlike `inner_path`, a cache does not reset it."""
    depth: int = 0
    """How many open cursors wait for this one."""
    hooks: tuple[Hook, ...] = ()
    """Whatever takes part in the run besides its operators."""

    def planned(self, pipeline: Stage) -> Stage:
        for hook in self.hooks:
            pipeline = hook.plan(pipeline)
        return pipeline

    def open(self, stage: Stage, state: Snapshot = None) -> Cursor[Any]:
        """The one way to open a stage: at `state`, or at the start if that is None."""
        if self.resources.closed.is_set():
            raise ValueError("the iterator is closed")
        ctx = self._replace(depth=self.depth + 1)
        for hook in self.hooks:
            stage, ctx = hook.opening(stage, ctx)
        cursor = stage.open(ctx, state)
        for hook in reversed(ctx.hooks):
            cursor = hook.opened(cursor)
        return cursor

    def fetch(self, stage: Stage, indices: Indices) -> Chunk:
        """The one way to read an input by index."""
        for hook in self.hooks:
            if (chunk := hook.fetch(stage, self, indices)) is not None:
                return chunk
        return stage.fetch(self, indices)

    def sharing(self, *occasion: Hashable) -> AbstractContextManager[None]:
        """Datasets that are made or described in this, for one `occasion`, look at a list of files only once."""
        return sharing(self.resources.get("findings", Findings), (self.restore.run, self.inner_path, *occasion))

    @property
    def epoch_key(self) -> tuple[int, ...]:
        """The epoch without leading zeros, so that a dataset has the same first epoch in any number of repeats."""
        first = next((i for i, number in enumerate(self.epoch) if number), len(self.epoch))
        return self.epoch[first:]

    @property
    def epoch_number(self) -> int:
        """The epoch as one count, which goes on from one enclosing epoch to the next."""
        number = self.epoch[0]
        for begun, count in zip(self.epoch[1:], self.passes, strict=True):
            number = number * max(count, 1) + begun
        return number

    def in_pass(self, number: int, count: int) -> Context:
        return self._replace(epoch=(*self.epoch, number), passes=(*self.passes, count))

    def in_first_epoch(self) -> Context:
        return self._replace(epoch=(0,), passes=())
