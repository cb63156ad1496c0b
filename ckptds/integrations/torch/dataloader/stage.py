"""The stage that a `DataLoader` reads. Its position is a count of batches."""

from collections import deque
from itertools import count, takewhile
from typing import Any

from ckptds.common.lazy import lazy
from ckptds.common.messages import show
from ckptds.integrations.torch.dataloader.epochs import Epoch
from ckptds.integrations.torch.dataloader.fetching import Reached, Read
from ckptds.integrations.torch.dataloader.order import length_of
from ckptds.integrations.torch.dataloader.source import Source, digest_of
from ckptds.integrations.torch.dataloader.workers import Job, Workers
from ckptds.kernel.context import Context
from ckptds.kernel.cursor import Cursor, Run
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.profiling import name_of
from ckptds.kernel.stage import Role, arg
from ckptds.observing.stacks import subject_of
from ckptds.ops.generators import FromGenerator


class Batches(FromGenerator):
    """In a blob it is a `from_generator`, so that states can be read where there is no torch."""

    generator: Any = arg(role=Role.RUNNING)
    """The `Source`."""

    @lazy
    def facts(self) -> Facts:
        return Facts(self, batched=True, varies=True)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return (_IterableCursor if self.generator.is_iterable else _SampledCursor)(self, ctx, state)

    def __repr__(self) -> str:
        source: Source = self.generator
        dataset, sampler = source.fetcher.dataset, type(source.sampling.sampler).__name__
        shown = type(dataset).__name__ + ("" if source.is_iterable else f" of {length_of(dataset)}, {sampler}")
        return f"DataLoader({shown})"


@name_of.register
def _(stage: Batches) -> str:
    return "DataLoader"


class _Cursor(Cursor[Batches]):
    """It runs in the trainer's thread, so that no other draws from the global generators while the sampler does."""

    _workers: Workers | None = None

    def start(self, state: Snapshot) -> None:
        self.source: Source = self.stage.generator
        self.index: int = state or 0

    def snapshot(self) -> Snapshot:
        return self.index

    def workers(self) -> Workers:
        """With none of the jobs that were given out before."""
        self.release()
        self._workers = Workers(self.source.fetcher, self.source.timeout, self.ctx)
        return self._workers

    def release(self) -> None:
        if self._workers:
            self._workers.close()


@subject_of.register
def _(cursor: _Cursor, names: dict[str, Any]) -> str:
    if "job" not in names:
        return "in its sampler" if isinstance(cursor, _SampledCursor) else ""
    job: Job = names["job"]
    where = f"in worker {job.worker}, " if cursor.source.fetcher.num_workers else ""
    if isinstance(job.task, Read):
        return f"{where}on batch {job.task.number} of the IterableDataset"
    return f"{where}on the batch of the items {show(job.task.indices)}"


class _SampledCursor(_Cursor):
    def run(self) -> Run:
        source, workers = self.source, self.workers()
        if source.rehearsal:
            yield workers.result(workers.submit(0, source.rehearsal))
            return
        number = self.ctx.epoch_number
        epoch, turns = source.epoch(number), max(source.fetcher.num_workers, 1)
        jobs: deque[Job] = deque()
        coming = takewhile(lambda each: each[1], ((step, epoch.task(step)) for step in count(self.index)))

        def ask() -> None:
            while len(jobs) < source.ahead and (found := next(coming, None)):
                jobs.append(workers.submit(found[0] % turns, found[1]))

        ask()
        while jobs:
            job = jobs.popleft()
            batch = workers.result(job)
            source.take_witness(number, self.index, job.task, batch)  # type: ignore[arg-type]
            ask()
            self.index += 1
            yield batch

    def skip(self, count: int) -> int:
        self.restart()
        before, self.index = self.index, self.source.epoch(self.ctx.epoch_number).steps_up_to(self.index + count)
        return int(self.index - before)


class _IterableCursor(_Cursor):
    """Takes a batch from each worker's copy of the dataset in turn, as torch does."""

    def run(self) -> Run:
        source = self.source
        epoch: Epoch = source.epoch(self.ctx.epoch_number)
        epoch.rewind()
        source.fetcher.forget()
        self.key, self.copies = epoch.key, self.workers()
        self.turns = deque(range(max(source.fetcher.num_workers, 1)))
        """The workers whose copies have not ended, the next one first."""
        self.given = [0] * len(self.turns)
        if self.index:
            self._replay(epoch)
        depth, asked = max(source.ahead // len(self.given), 1), list(self.given)
        jobs: deque[Job] = deque()

        def ask(worker: int) -> None:
            jobs.append(self.copies.submit(worker, Read(self.key, asked[worker])))
            asked[worker] += 1

        for worker in list(self.turns) * depth:
            ask(worker)
        while jobs:
            job = jobs.popleft()
            if type(batch := self.copies.result(job)) is not Reached:
                if not self.index:
                    epoch.digest = digest_of(batch)
                ask(job.worker)
                self.index += 1
                yield batch

    def _next(self) -> Any:
        while self.turns:
            worker = self.turns.popleft()
            batch = self.copies.result(self.copies.submit(worker, Read(self.key, self.given[worker])))
            if type(batch) is not Reached:
                self.given[worker] += 1
                self.turns.append(worker)
                return batch
        return None

    def _replay(self, epoch: Epoch) -> None:
        """Read the epoch so far again. The copies do that side by side, and collate next to nothing."""
        cause = "It must yield the same samples again, drawing only from the global generators or from its attributes."
        first = digest_of(self._next())
        while self.turns and (left := self.index - sum(self.given)):
            if not (rounds := left // len(self.turns)):
                self._next()
                continue
            reads = {worker: Read(self.key, self.given[worker] + rounds, wanted=False) for worker in self.turns}
            for job in [self.copies.submit(worker, read) for worker, read in reads.items()]:
                self.given[job.worker] = self.copies.result(job).batches
                if self.given[job.worker] < reads[job.worker].number:
                    self.turns.remove(job.worker)
        if sum(self.given) < self.index:  # No batch has this digest, so a stream that has ended early is refused.
            epoch.digest = "longer"
        epoch.confirm(first, "the IterableDataset's stream", cause)
