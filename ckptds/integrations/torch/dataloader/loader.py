"""`DataLoader`: torch's arguments and our states, over a `Loader`."""

from __future__ import annotations

import copy
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, Self, TypeVar

import torch
from torch.utils.data._utils.pin_memory import pin_memory as pinned

from ckptds.codec.envelope import BytesLike
from ckptds.common import checks
from ckptds.common.callers import hook, is_in, stack
from ckptds.dataset import Dataset
from ckptds.integrations.torch.dataloader.memory import Start
from ckptds.integrations.torch.dataloader.order import Sampling, length_of
from ckptds.integrations.torch.dataloader.passes import Passes, TorchPass
from ckptds.integrations.torch.dataloader.record import KEY, record_of
from ckptds.integrations.torch.dataloader.seeds import Seed
from ckptds.integrations.torch.dataloader.source import Source
from ckptds.integrations.torch.dataloader.stage import Batches
from ckptds.integrations.torch.dataloader.verifying import agrees_with
from ckptds.integrations.torch.ranks import rank_and_world
from ckptds.kernel.description import Scope
from ckptds.loader import Loader, Pass
from ckptds.restoring.runner import Place
from ckptds.state.blob import State, read_state, write_state

T = TypeVar("T", covariant=True)

_TorchDataLoader = torch.utils.data.DataLoader

_CHANGED = (
    "a batch from the start of the run {}. The dataset, its transforms or collate_fn have changed, or depend on "
    "earlier samples, or draw from a generator that the loader cannot seed."
)


class DataLoader(Loader[Any], _TorchDataLoader[T]):  # type: ignore[misc]
    """`torch.utils.data.DataLoader`, with `state_dict` and `load_state_dict`. It takes the same arguments.

    As in torch, each pass starts a new epoch. Only the first pass after a load goes on with the saved one. The sampler,
    the dataset and `collate_fn` draw from generators that are seeded for them, so no batch depends on `num_workers`.

    Args:
        dataset: A map-style dataset, or an `IterableDataset`. A restore reads the latter's epoch again up to the
            position, and needs the same `num_workers`.
        batch_size, shuffle, sampler, batch_sampler, drop_last, collate_fn: As in torch. They shape the batches.
        num_workers, worker_init_fn, prefetch_factor, timeout, pin_memory, pin_memory_device: As in torch.
        generator: As in torch, it decides the order and the draws. It is drawn from once, for `seed`.
        multiprocessing_context, persistent_workers, in_order: Accepted, and without effect. Workers are new
            interpreters that last as long as the loader, and batches come in order.
        seed: The source of all draws. If None, it is drawn now from `generator` or torch's global generator, is
            rank 0's on every rank, and is replaced by that of a loaded state.
        adapt: The default for loads: accept another batch size, sampler or dataset length.
        verify: The default for loads: make one of the run's first batches again, and warn if it differs.
        profile: Time the dataset and `collate_fn`, for `stats`.

    >>> loader = DataLoader(range(6), batch_size=2, shuffle=True)
    >>> batches = iter(loader)
    >>> first = next(batches)
    >>> resumed = DataLoader(range(6), batch_size=2, shuffle=True)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> torch.cat(list(resumed)).equal(torch.cat(list(batches)))
    True
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        adapt: bool = False,
        verify: bool = True,
        profile: bool = False,
    ) -> None:
        _check_dataset(dataset)
        _TorchDataLoader.__init__(
            self,
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last),
            *(timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if timeout and not num_workers:
            raise ValueError("DataLoader: timeout needs num_workers > 0")
        if isinstance(self._index_sampler, Iterator) or isinstance(sampler, Iterator):
            _check_can_start_over(self._index_sampler if sampler is None else sampler)
        if shuffle:
            self.sampler.generator = None  # type: ignore[attr-defined]  # It is used only to draw the seed.
        # Public, since Lightning makes a loader anew from its attributes.
        self.seed = checks.optional(checks.seed)("DataLoader: seed", seed)
        self.adapt = checks.flag("DataLoader: adapt", adapt)
        self.verify = checks.flag("DataLoader: verify", verify)
        self.profile = checks.flag("DataLoader: profile", profile)
        self._set_up(self._draw_seed(sys._getframe(1)) if self.seed is None else Seed(self.seed))

    def _draw_seed(self, caller: FrameType) -> Seed:
        sampling = Sampling(self)
        size = None if isinstance(self.dataset, torch.utils.data.IterableDataset) else length_of(self.dataset)
        if sampling.elastic:
            name, replicas = f"{sampling.length()} in {sampling.sampler.num_replicas}", sampling.sampler.num_replicas
            return Seed.drawn(self.generator, name, size, on_every_rank=replicas == rank_and_world()[1])
        site = next((frame for frame in stack(caller) if not is_in(frame, "lightning", "typing")), caller)
        name = f"{os.path.basename(site.f_code.co_filename)}:{site.f_lineno}"
        return Seed.drawn(self.generator, name, size, on_every_rank=False)

    def _set_up(self, seed: Seed) -> None:
        self._source = Source(self, seed)
        Loader.__init__(self, Dataset(Batches(self._source, None, None)), profile=self.profile)
        self._passes = Passes(self)
        self._aside: DataLoader[T] | None = None
        self._pins = False
        self._renumbered = False
        """The last load cut the rest of its epoch into other batches."""

    # Torch's side.

    @property
    def dataset(self) -> Any:
        caller = sys._getframe(1)
        if on_dataset := hook("on_dataset", caller):
            on_dataset(self, caller)
        return vars(self)["dataset"]

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        vars(self)["dataset"] = dataset

    @property
    def multiprocessing_context(self) -> Any:
        """It has no effect: workers are always new interpreters."""
        caller = sys._getframe(1)
        # The integration learns of a fit by a trial `iter`, which Lightning skips for torch loaders. It asks for this.
        if caller.f_code.co_name == "_worker_check" and (on_iter := hook("on_iter", caller)):
            on_iter(self, caller)
        return super().multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        _TorchDataLoader.multiprocessing_context.fset(self, context)  # type: ignore[attr-defined]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("epoch", "position") and getattr(type(self), name) is getattr(DataLoader, name):
            raise AttributeError(
                f"a DataLoader counts its own {name}. Move it with advance or load_state_dict, or give your attribute "
                "another name."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return _TorchDataLoader.__len__(self)

    def __bool__(self) -> bool:
        return length_of(self) != 0

    def __repr__(self) -> str:
        return repr(self._stage)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy stands where this loader does, and has workers of its own."""
        passes, source = self._passes, self._source
        saved_at, blob = passes.saved_at, self.save_state()
        passes.saved_at = saved_at
        start = source.memory.start(), source.set_up.first_arguments
        return _rebuilt, (type(self), self._attributes(), start, blob, passes.is_at_a_look())

    def __copy__(self) -> Self:
        """It shares a map-style dataset. What carries values from epoch to epoch, as a sampler does, is copied."""
        shared = [self.collate_fn, self.worker_init_fn, *self._source.memory.shared_by_copies()]
        shared += [] if self._source.is_iterable else [self.dataset]
        return copy.deepcopy(self, {id(each): each for each in shared})

    def _attributes(self) -> dict[str, Any]:
        """Those that torch's class or a subclass has set."""
        ours = {"_stage", "_dataset", "_stream", "_batches", "_put_at", "_trainer", "_source", "_passes", "_aside"}
        return {name: value for name, value in vars(self).items() if name not in ours}

    # The position.

    @property
    def epoch(self) -> int:
        """The epoch that is being read, from 0. A look at one batch, as in `next(iter(loader))`, does not count."""
        return self._passes.epoch()

    @property  # type: ignore[misc]
    def position(self) -> int:
        """How many batches of `epoch` have been handed out. A look does not count here either."""
        return self._passes.position()

    def _next_batch(self) -> tuple[int, int]:
        return self._counts(self._first_unused() or self._batches._runner.at)

    def advance(self, n: int) -> int:
        """Skip `n` batches, going on into later epochs. The pass in progress, or else the next, goes on from there.

        >>> loader = DataLoader(range(6), batch_size=2)
        >>> loader.advance(2), list(loader)
        (2, [tensor([4, 5])])
        """
        self._source.follow(self)
        if (runner := self._batches._runner)._resources.closed.is_set():
            runner.go_to(runner.at)
        skipped = super().advance(n)
        self._passes.advanced()
        return skipped

    def end_epoch(self) -> None:
        """Drop the rest of the epoch. Call it after a loop that may leave early, so that a state says that it has.

        >>> loader = DataLoader(range(6), batch_size=2)
        >>> pairs = list(zip("ab", loader))
        >>> loader.end_epoch()
        >>> loader.epoch, loader.position
        (1, 0)
        """
        self._passes.end_epoch()

    def reset(self) -> None:
        """Go back to the start of epoch 0."""
        self._source.reset()
        self._passes.looks_due = 0
        super().reset()

    def _own_state(self) -> bytes:
        self._passes.saved_at = self._batches._runner.at
        state = read_state(super()._own_state())
        record = self._source.record(state.epoch)
        scope = Scope(self._stage.replace(identity={KEY: record._asdict()}))
        return write_state(State(scope, state.epoch, state.position, state.snapshot))

    def restore_state(self, blob: BytesLike, *, adapt: bool | None = None, verify: bool | None = None) -> None:
        """Go to a saved position, from which the next pass goes on. No sample before it is loaded, but for `verify`.

        Args:
            blob: What `save_state` returned.
            adapt: Accept another batch size, sampler or dataset length. The default is the loader's.
            verify: Make one of the run's first batches again, and warn if it differs. The default is the loader's.

        >>> first, later = DataLoader(range(4), batch_size=2), DataLoader(range(4), batch_size=2)
        >>> batch = next(iter(first))
        >>> later.restore_state(first.save_state())
        >>> list(later)
        [tensor([2, 3])]
        """
        if isinstance(blob, Mapping):
            raise TypeError("restore_state takes the bytes of save_state(). Pass a state_dict() to load_state_dict.")
        source, state = self._source, read_state(blob)
        has_looked = self._passes.has_only_looked()
        source.follow(self)
        adapt = self.adapt if adapt is None else checks.flag("adapt", adapt)
        goal = source.judge(record_of(state), state.epoch, state.position, self.seed, adapt)
        verify = self.verify if verify is None else checks.flag("verify", verify)
        if verify and goal.record.witness and not agrees_with(self, goal.record.witness, _CHANGED, adapt):
            goal = goal._replace(record=goal.record._replace(witness=(), recent=()))
        if source.is_iterable and not verify:
            goal = goal._replace(record=goal.record._replace(digest=""))
        self._passes.expect_looks(goal.record.looks_at_each_start(), has_looked)
        source.resume(goal, verify)
        self._passes.adapts = adapt
        scope = Scope(self._stage, functions=True)
        self._batches.restore_state(write_state(State(scope, goal.epoch, goal.position, goal.position or None)))
        self._passes.go_on_from_here()
        self._renumbered = goal.position != state.position
        self._restores += 1
        self._moved()

    # Passes.

    def _begin_pass(self, on_batch: Callable[[Place], None] | None = None) -> Pass:
        self._pins = self.pin_memory and _can_pin()
        return TorchPass(self, on_batch)

    def _pass_aside(self, blob: bytes | None = None) -> Iterator[Any]:
        if self._aside is None:
            self._aside = object.__new__(type(self))
            vars(self._aside).update(self._attributes())
            self._aside._set_up(self._source.seed)
        vars(self._aside).update({name: value for name, value in vars(self).items() if not name.startswith("_")})
        self._aside._source.epochs.clear()
        Loader.reset(self._aside)
        return self._aside._begin_pass()

    def _convert(self, batch: Any) -> Any:
        return pinned(batch) if self._pins else batch  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """Stop the workers. The next pass starts new ones."""
        super().close()
        if self._aside is not None:
            self._aside.close()


def _rebuilt(
    kind: type[DataLoader[Any]],
    attributes: dict[str, Any],
    start: tuple[Start, dict[str, Any]],
    blob: bytes,
    is_at_a_look: bool,
) -> DataLoader[Any]:
    loader = object.__new__(kind)
    vars(loader).update(attributes)
    loader._set_up(Seed(0))
    loader._source.memory.start_as(start[0])
    loader._source.set_up.first_arguments = start[1]
    loader.restore_state(blob, verify=False)
    if is_at_a_look:
        loader._passes.stand_at_a_look()
    return loader


def _check_dataset(dataset: Any) -> None:
    if isinstance(dataset, Dataset):
        raise TypeError("DataLoader takes a PyTorch dataset. For a ckptds Dataset use TorchLoader(ds.batch(size)).")
    if isinstance(dataset, torch.utils.data.IterDataPipe):
        raise TypeError("DataLoader does not shuffle or shard an IterDataPipe. Iterate over it in an IterableDataset.")


def _check_can_start_over(sampler: Any) -> None:
    if not hasattr(sampler, "__dict__"):
        raise TypeError(
            f"DataLoader: the sampler is a {type(sampler).__name__}, which a restore cannot start again. Pass a list, "
            "or an object whose __iter__ makes the iterator."
        )


def _can_pin() -> bool:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type == "mps":
        warnings.warn("DataLoader: pin_memory=True has no effect, since no accelerator here uses it.", stacklevel=4)
        return False
    return True
