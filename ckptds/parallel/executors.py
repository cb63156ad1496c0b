"""A pool over an executor that belongs to the user. That is never shut down, and may or may not pickle."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any

from ckptds.parallel.failures import TransportError
from ckptds.parallel.pickling import Packet
from ckptds.parallel.pool import Pool, Pools, T
from ckptds.parallel.requests import Program, Request, answer


class ExecutorPool(Pool):
    def __init__(self, pools: Pools, count: int, executor: Executor) -> None:
        super().__init__(pools, count)
        self._executor = executor
        self._program = Program(local=False)

    def call(self, name: str, function: Callable[..., T], *arguments: Any, shared: Sequence[Any] = ()) -> tuple[T, int]:
        self.pools.check()
        return Request(name, function, arguments, shared, self._program).send(self._exchange)

    def rest(self) -> None:
        self._program.refresh()
        super().rest()

    def _exchange(self, request: Request) -> Packet | tuple[Any]:
        submitted = _Submitted(request)
        done: SimpleQueue[Future[Any]] = SimpleQueue()
        self._executor.submit(submitted).add_done_callback(done.put)
        reply: Packet | tuple[Any] = self.pools.take(done).result()
        if submitted.error is not None:
            raise submitted.error
        return reply


class _Submitted:
    """Makes the call itself if the executor runs it in this process, and turns into a packet if it is pickled."""

    error: TransportError | None = None
    _packet: Packet | None = None

    def __init__(self, request: Request) -> None:
        self._request = request
        self._nonce = os.urandom(16)  # Dask runs equal tasks once, and their elements would share memory.

    def __call__(self) -> tuple[Any]:
        return (self._request.function(*self._request.arguments),)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._packet is None and self.error is None:
            try:
                self._packet = _detached(self._request.pack())
            except TransportError as error:  # Executors differ in what they make of a pickling error.
                self.error = error
        return _Ckptds, (self._packet, self._nonce)


class _Ckptds:
    """A request that has travelled. Executors show this name for its task."""

    def __init__(self, packet: Packet | None, nonce: bytes) -> None:
        self._packet = packet
        self._nonce = nonce

    def __call__(self) -> Packet | None:
        # A copy, since the function may change its input and the executor may run the task again.
        return self._packet and _detached(answer(_detached(self._packet)))


def _detached(packet: Packet) -> Packet:
    return Packet(packet.body, [bytearray(buffer) for buffer in packet.buffers])
