"""A map's team when its workers are processes or a user's executor. Each of its threads talks to one at a time."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

from ckptds.parallel import executors
from ckptds.parallel.ahead import Failure
from ckptds.parallel.chunks import Chunk, Outcome, Team, compute
from ckptds.parallel.pickling import Recent
from ckptds.parallel.processes import STRIKES, WorkerDied, WorkerProcess
from ckptds.parallel.requests import Request, TransportError, WorkerError
from ckptds.parallel.threads import Crew
from ckptds.parallel.workers import Workers


class RemoteTeam(Team):
    seconds = 0.02
    longest = 128

    def __init__(self, crew: Crew, workers: Workers) -> None:
        super().__init__(crew, workers.count)
        self._executor = workers.executor
        self._parcels = Recent()
        self._idle: list[WorkerProcess] = []

    def compute(self, chunk: Chunk) -> Outcome:
        if not isinstance(self._executor, str):
            return self._compute(chunk, partial(executors.exchange, self._executor, self.crew))
        try:
            process = self._idle.pop()
        except IndexError:
            process = WorkerProcess(self.crew)
        try:
            return self._compute(chunk, process.exchange)
        finally:
            self._idle.append(process)

    def _compute(self, chunk: Chunk, exchange: Callable[[Request], Any]) -> Outcome:
        """If the chunk as a whole does not come back, send its elements singly, to find the one that is to blame."""
        if len(chunk.inputs) > 1:
            try:
                return self._ask(chunk, chunk.inputs, exchange)
            except (WorkerDied, TransportError):
                pass
        results: list[Any] = []
        seconds, bytes_sent = 0.0, 0
        try:
            for element in chunk.inputs:
                outcome = self._insist(chunk, element, exchange)
                results += outcome.results
                seconds, bytes_sent = seconds + outcome.seconds, bytes_sent + outcome.bytes_sent
                if type(results[-1]) is Failure:
                    break
        except WorkerError as error:
            results.append(Failure(error))
        return Outcome(results, seconds, bytes_sent)

    def _insist(self, chunk: Chunk, element: Any, exchange: Callable[[Request], Any]) -> Outcome:
        for _ in range(STRIKES):
            try:
                return self._ask(chunk, [element], exchange)
            except WorkerDied as death:
                how = str(death)
        raise WorkerError(
            f"{chunk.sender.name} killed its worker {STRIKES} times in a row on the element {reprlib.repr(element)}; "
            f"the last one {how}. Fix the function, or step over the element with the iterator's advance(1). "
            "With a Loader, filter the element out before this stage, and restore with adapt=True."
        )

    def _ask(self, chunk: Chunk, inputs: list[Any], exchange: Callable[[Request], Any]) -> Outcome:
        self.crew.check()
        call = chunk.sender.call
        request = Request(chunk.sender.name, compute, (call, inputs), [call], self._parcels)
        outcome: Outcome = request.send(exchange)
        return outcome._replace(bytes_sent=request.bytes_sent)
