"""All that a `DataLoader` knows about its stream, and the rules by which it takes a saved state."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, SequentialSampler

from ckptds.codec.values import pack_value
from ckptds.common.messages import log
from ckptds.errors import CheckpointWarning, CorruptBlobError, MismatchError, NotSerializableError
from ckptds.identity.data import element_digest
from ckptds.integrations.torch.dataloader.epochs import MAX_AHEAD, Epoch, SampledEpoch
from ckptds.integrations.torch.dataloader.fetching import Fetch, Fetcher
from ckptds.integrations.torch.dataloader.memory import Memory, epoch_in, is_epoch, is_far_generator
from ckptds.integrations.torch.dataloader.order import Cut, Sampling, length_of
from ckptds.integrations.torch.dataloader.reachable import outline
from ckptds.integrations.torch.dataloader.record import Record
from ckptds.integrations.torch.dataloader.seeds import Seed, warn_of_one_seed
from ckptds.integrations.torch.dataloader.setting_up import SetUp
from ckptds.integrations.torch.dataloader.unsaved import Unsaved
from ckptds.integrations.torch.ranks import rank_and_world
from ckptds.kernel.randomness import derive

_CUTTING = frozenset({"batch_size", "drop_last"})
_OTHER_GENERATORS = (
    "DataLoader: the state is that of rank {}, and this rank's sampler or IterableDataset uses generators that began "
    "differently, such as those of its transforms. They go on as they are now. For an exact resume, save on each rank."
)
_WITNESSED = frozenset({1, 4, 16, 64})


class Resumption(NamedTuple):
    """Where a state leads, given the loader as it is now."""

    record: Record
    epoch: int
    position: int
    adapt: bool
    awaited: dict[str, Any]
    """Arguments as the saved run had set them, which this program has yet to do."""


class Source:
    """It holds no reference to the loader, whose workers stop when it is dropped."""

    def __init__(self, loader: Any, seed: Seed) -> None:
        self.seed, self.looks, self.early_looks = seed, 0, 0
        self.epochs: dict[int, Epoch] = {}
        """The last two that have begun, since a trainer may give back batches from before an epoch's end."""
        self.witness: tuple[Any, ...] = ()
        self.rehearsal: Fetch | None = None
        """While this is set, it is the only task."""
        self.is_iterable = isinstance(loader.dataset, IterableDataset)
        self._take_sampler(loader)
        self.follow(loader)
        self.set_up = SetUp(self.outline(), self._arguments())

    def _take_sampler(self, loader: Any) -> None:
        self.sampling = Sampling(loader)
        root, dataset = (loader.dataset, None) if self.is_iterable else (self.sampling.sampler, loader.dataset)
        self.memory = Memory(root, dataset)
        self._unsaved = Unsaved(root, self.memory)

    def follow(self, loader: Any) -> None:
        """As with torch's loader, a program may set attributes between passes."""
        self.fetcher, self.timeout = Fetcher(loader), loader.timeout
        self.ahead = max(1, min(loader.num_workers * (loader.prefetch_factor or 2), MAX_AHEAD))
        if loader._index_sampler is not self.sampling.root:
            self._take_sampler(loader)

    def epoch(self, number: int) -> Any:
        if number not in self.epochs:
            self.epochs = {old: epoch for old, epoch in self.epochs.items() if old == number - 1}
            self.epochs[number] = self._begin(number)
        return self.epochs[number]

    def _begin(self, number: int, saved: Record | None = None, adapt: bool = False) -> Epoch:
        key = derive("DataLoader", self.seed.value, number)
        overruled, self.seed.overruled = self.seed.overruled, False  # One warning is enough.
        if self.is_iterable:
            self.fetcher.seeds_differed = overruled
            return Epoch(key, self.memory, saved, adapt)
        if overruled and not self._is_distributed() and type(self.sampling.sampler) is not SequentialSampler:
            warn_of_one_seed("sampler", "Use a DistributedSampler, or give each rank its own seed=.")
        return SampledEpoch(key, self.memory, self.sampling, self._unsaved, saved, adapt)

    def reset(self) -> None:
        self.epochs, self.looks, self.early_looks = {}, 0, 0
        self.set_up.awaited, self.set_up.recent = {}, ()
        self.memory.go_back_to(_epochs_in(self.memory.take()) if self._is_told() else {})

    def _is_told(self) -> bool:
        return any(hasattr(each, "set_epoch") for each in (self.sampling.sampler, self.fetcher.dataset))

    def count_look(self, number: int) -> None:
        self.early_looks += number == self.early_looks
        self.looks += 1

    def forget(self, number: int) -> None:
        """As if the epoch had not begun. What the program has set since then stays."""
        self.memory.apply(self.epochs.pop(number).rewind())

    def outline(self) -> list[Any]:
        return [] if self.is_iterable else outline(self.fetcher.dataset, self.fetcher.collate_fn)

    def begin_pass(self, is_within_epoch: bool) -> bool:
        """Whether a batch of the saved run is to be made again, now that the program has set its dataset up."""
        self.seed.begin_pass(None if self.is_iterable else length_of(self.fetcher.dataset))
        return self.set_up.begin_pass(self.outline(), self._arguments, is_within_epoch, bool(self.witness))

    def end_pass(self) -> None:
        self.set_up.settled = self.outline()

    def take_witness(self, number: int, step: int, task: Fetch, batch: Any) -> None:
        """A later batch of the first epoch replaces an earlier one. A restore makes it with nothing before it, so the
        check also shows a dataset whose samples depend on those that it has loaded before.
        """
        epoch = self.epoch(number)
        for_the_run = self.set_up.is_as_made and (not self.witness or (number == self.looks and step in _WITNESSED))
        if for_the_run or not epoch.witness:
            with suppress(NotSerializableError):
                pack_value(task.indices)
                witness = (*task, digest_of(batch))
                epoch.witness = self.set_up.recent = epoch.witness or witness
                self.witness = witness if for_the_run else self.witness

    # Saving.

    def record(self, number: int) -> Record:
        epoch = self.epochs.get(number)
        arguments = self._arguments() | self.set_up.awaited
        fields = self.set_up.fields(arguments) | (epoch.fields() if epoch else {"before": self.memory.take()})
        common = self.seed.value, arguments, *self._ranks(), self.looks, self.early_looks, self.memory.origin
        fields |= {"far_origin": self.memory.far_origin}
        return Record(*common, witness=self.witness, **fields)

    def _arguments(self) -> dict[str, Any]:
        fetcher, sampler = self.fetcher, self.sampling.sampler
        if self.is_iterable:
            return {
                "batch_size": fetcher.batch_size,
                "drop_last": fetcher.drop_last,
                "num_workers": fetcher.num_workers,
            }
        cut = self.sampling.cut()
        found = {"len(dataset)": length_of(fetcher.dataset), "sampler": type(sampler).__name__}
        found |= {"batch_size": None if self.sampling.batcher is None else cut.size, "drop_last": cut.drop_last}
        if self.sampling.elastic:
            found |= {"sampler.seed": int(sampler.seed), "sampler.shuffle": bool(sampler.shuffle)}
        return found

    def _ranks(self) -> tuple[int, int]:
        inner = self.sampling.sampler
        for sampler in (inner, getattr(inner, "sampler", None)):
            rank, world = getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)
            if type(rank) is int and type(world) is int:
                return rank, world
        return rank_and_world()

    def _is_distributed(self) -> bool:
        inner = self.sampling.sampler
        names = ("num_replicas", "world_size", "rank")
        return any(hasattr(each, name) for each in (inner, getattr(inner, "sampler", None)) for name in names)

    # Restoring.

    def judge(self, record: Record, epoch: int, position: int, seed: int | None, adapt: bool) -> Resumption:
        """Refuse a state, or say where it leads. It changes nothing. `seed` is the one that the loader was given."""
        sampling, (rank, world) = self.sampling, self._ranks()
        was, now = record.arguments | {"seed": record.seed}, self._arguments() | {"seed": record.seed}
        now["seed"] = record.seed if seed is None else seed
        awaited = self.set_up.to_await(record, now) if world == record.world else {}
        now |= awaited
        if world != record.world and not sampling.elastic and (self.is_iterable or self._is_distributed()):
            was["world size"], now["world size"] = record.world, world
        changed = [name for name in was | now if was.get(name) != now.get(name)]
        if sampling.elastic and world != record.world and None not in (was.get("batch_size"), now["batch_size"]):
            changed = [name for name in changed if name != "batch_size"]
        recut = set(changed) <= _CUTTING and bool(record.cut and sampling.batcher is not None and was["batch_size"])
        if changed:
            self._accept(
                was, now, changed, "where it was" if recut or not record.blocks else "with the next epoch", adapt
            )
            record = record._replace(seed=now["seed"], witness=(), recent=())
        if "sampler" in changed or "len(dataset)" in changed:
            record = record._replace(before=_epochs_in(record.before), since={})
        if rank != record.rank and not sampling.elastic:
            record = self._from_another_rank(record, adapt)
        if not record.blocks:
            return Resumption(record, epoch, 0, adapt, awaited)
        if changed and not recut:
            return Resumption(
                record._replace(blocks=0, before=record.before | record.since), epoch + 1, 0, adapt, awaited
            )
        if self.is_iterable:
            return Resumption(record, epoch, position, adapt, awaited)
        if not record.cut:
            raise CorruptBlobError("cannot restore: the DataLoader's state is malformed.")
        cut = Cut(*record.cut)
        if changed or not awaited:
            cut, position = self._recut(cut, position)
        return Resumption(record._replace(cut=tuple(cut)), epoch, position, adapt, awaited)

    def _accept(self, was: dict[str, Any], now: dict[str, Any], changed: list[str], how: str, adapt: bool) -> None:
        saved, own = (", ".join(f"{name}={side.get(name)}" for name in changed) for side in (was, now))
        text = f"the DataLoader has {own}, but the checkpoint has {saved}"
        if not adapt:
            why = " An IterableDataset's stream depends on how it is shared out." if self.is_iterable else ""
            raise MismatchError(f"cannot restore: {text}.{why} Make it as before, or pass adapt=True to go on {how}.")
        log.warning("restored with adapt=True: %s. It goes on %s", text, how)

    def _from_another_rank(self, record: Record, adapt: bool) -> Record:
        """Trainers keep rank 0's state alone. Its order says nothing about this rank's, and its memory may not."""
        record = record._replace(digest="", witness=(), recent=())
        if record.far_origin != self.memory.far_origin and any(map(is_far_generator, record.before | record.since)):
            if not adapt:
                warnings.warn(_OTHER_GENERATORS.format(record.rank), CheckpointWarning, stacklevel=4)
            before, since = (
                {p: v for p, v in each.items() if not is_far_generator(p)} for each in (record.before, record.since)
            )
            record = record._replace(before=before, since=since)
        if record.origin == self.memory.origin or all(map(is_epoch, record.before | record.since)):
            return record
        if not adapt:
            raise MismatchError(
                f"cannot restore: the state is that of rank {record.rank}, and this rank's sampler or IterableDataset "
                "carries other values from epoch to epoch. Save a state on each rank, or pass adapt=True to go on "
                "with the values that it has now, so that samples may repeat or be missed."
            )
        return record._replace(before=_epochs_in(record.before), since={})

    def _recut(self, old: Cut, position: int) -> tuple[Cut, int]:
        """The rest of the epoch in the present batches. They are numbered so that the epoch ends at its `len`."""
        new, length = self.sampling.cut(), self.sampling.length()
        if new[:4] == old[:4]:
            return old, position
        offset = old.start(position, length)
        if length is None:
            return new._replace(first=position, offset=offset), position
        if position >= old.steps(length):
            offset = max(offset, length)
        first = max(new.steps(length) - new._replace(offset=offset).steps(length), 0)
        return new._replace(first=first, offset=offset), first

    def resume(self, resumption: Resumption, verify: bool) -> None:
        record, number, _, adapt, awaited = resumption
        values = record.before
        if record.blocks or self.epochs:
            self.memory.go_back_to(values)
        else:  # What the program has set just before the load, as with `set_epoch`, is meant for the coming epoch.
            now, first = self.memory.take(), self.memory.first_values
            if record.origin != self.memory.origin and self._is_told() and epoch_in(now):  # Before the loader was made.
                first = {}
            told = [path for path in _epochs_in(now) if now[path] != first.get(path)]
            self.memory.apply({path: value for path, value in values.items() if path not in told})
        self.seed, self.witness = self.seed.replaced_by(record.seed, number, bool(record.blocks)), record.witness
        self.looks, self.early_looks = record.looks, record.early_looks
        self.epochs = {number: self._begin(number, record, adapt)} if record.blocks else {}
        self.set_up.loaded(record, awaited, self.outline(), verify)


def _epochs_in(values: dict[str, bytes]) -> dict[str, bytes]:
    return {path: value for path, value in values.items() if is_epoch(path)}


def digest_of(batch: Any) -> str:
    """Empty for a batch that cannot be looked at, which must never stop a run."""
    try:
        return element_digest(batch).hex()
    except Exception:
        return ""
