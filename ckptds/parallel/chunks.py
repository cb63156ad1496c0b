"""A map's unit of work: a run of elements that one worker computes in one go."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias

from ckptds.core.context import Context
from ckptds.parallel.ahead import Failure
from ckptds.parallel.threads import Crew, Pool, current
from ckptds.parallel.weight import weigh
from ckptds.parallel.workers import Workers

Call: TypeAlias = Callable[[Any], Any]

_CHUNK_BYTES = 2 << 20


class Outcome(NamedTuple):
    results: list[Any]
    """One for each input, up to and including the first `Failure`."""
    seconds: float = 0.0
    bytes_sent: int = 0


def compute(call: Call, inputs: Iterable[Any]) -> Outcome:
    results = []
    started = time.perf_counter()
    try:
        for element in inputs:
            results.append(call(element))
    except BaseException as error:
        results.append(Failure(error))
    return Outcome(results, time.perf_counter() - started)


class Team:
    """The workers of a map. This one computes on its own threads; subclasses use them to talk to other workers."""

    seconds = 0.001
    """How long a chunk should take: long enough to dwarf the cost of handing it over."""
    longest = 32

    def __init__(self, crew: Crew, count: int) -> None:
        self.crew = crew
        self.pool = Pool(crew, count)
        self.window = 2 * count + 1
        """How many chunks a consumer may be behind."""

    @staticmethod
    def of(workers: Workers, ctx: Context) -> Team:
        crew = Crew.of(ctx)

        def make() -> Team:
            if workers.executor == "thread":
                return Team(crew, workers.count)
            from ckptds.parallel.remote import RemoteTeam

            return RemoteTeam(crew, workers)

        return crew.shared((Team, workers.key(ctx)), make)

    def compute(self, chunk: Chunk) -> Outcome:
        return compute(chunk.sender.call, (element for element in chunk.inputs if not chunk.closed))


class Sender:
    """One reader's use of a team."""

    def __init__(self, call: Call, workers: Workers, ctx: Context) -> None:
        self.call = call
        self.name = workers.name
        self.team = Team.of(workers, ctx)
        self.size = 1
        """How many elements the next chunk should have."""

    def learn(self, inputs: list[Any], outcome: Outcome) -> None:
        """Size chunks by what this one cost. They grow only as they are used up, so a short read wastes little."""
        results, seconds, bytes_sent = outcome
        weight = max(weigh(inputs[0]) + weigh(results[-1]), bytes_sent // len(results))
        by_time = self.team.seconds * len(results) / max(seconds, 1e-9)
        self.size = max(1, int(min(self.size + len(results), self.team.longest, by_time, _CHUNK_BYTES / weight)))


class Chunk:
    """Inputs that are handed to a team at once, and their results in order."""

    closed = False

    def __init__(self, sender: Sender, inputs: list[Any]) -> None:
        self.sender = sender
        self.inputs = inputs
        self._team = sender.team
        self._used = 0
        self._outcome: SimpleQueue[Outcome] = SimpleQueue()
        self._results: list[Any] | None = None
        if inputs:
            self._team.pool.submit(self._work)

    def take(self) -> Any:
        """The next result, which may be a `Failure`."""
        if self._results is None:
            outcome = self._team.crew.take(self._outcome)
            if self.closed:
                raise ValueError("the iterator is closed")
            self.sender.learn(self.inputs, outcome)
            self._results = outcome.results
        if self._used >= len(self._results):  # The work stopped at a failure, which has been dropped.
            self.inputs, self._used, self._results = self.inputs[self._used :], 0, None
            self._team.pool.submit(self._work)
            return self.take()
        result, self._results[self._used] = self._results[self._used], None
        self._used += 1
        return result

    def drop(self) -> None:
        self._used += 1

    def close(self) -> None:
        self.closed = True

    def _work(self) -> None:
        if self.closed:
            return
        current.task = self
        try:
            outcome = self._team.compute(self)
        except BaseException as error:
            outcome = Outcome([Failure(error)])
        current.task = None
        self._outcome.put(outcome)
