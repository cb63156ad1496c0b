"""Calling one of this package's functions in a worker, over any way of swapping packets."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ckptds.core.context import log
from ckptds.parallel.ahead import Failure
from ckptds.parallel.pickling import MissingParcel, Packet, Parcel, Recent, dump, load

_WAY_OUT = {
    "function": (
        "Create what cannot be pickled (a lock, an open file, a connection) inside the function, and define the "
        "function in the main script or in a module that workers can import; or use executor='thread'."
    ),
    "input": "Pass values that can be pickled, or use executor='thread'.",
    "result": "Return values that can be pickled, or use executor='thread'.",
}


class WorkerError(RuntimeError):
    """Workers could not do what a serial run would have done. It says nothing about the element itself."""


class TransportError(WorkerError):
    """Something did not survive pickling."""


class Request:
    """`function(*arguments)` for the stage `name`.

    `shared` are the user's functions in the arguments. They are pickled once, into `parcels`, and a worker keeps them.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], arguments: Any, shared: Iterable[Any], parcels: Recent
    ) -> None:
        self.name = name
        self.function = function
        self.arguments = arguments
        self.bytes_sent = 0
        self._shared = shared
        self._parcels = parcels
        self._enclose: set[bytes] = set()

    def pack(self) -> Packet:
        try:
            parcels = {id(each): self._parcels.get(id(each), partial(Parcel, each)) for each in self._shared}
        except Exception as error:
            raise self._cannot("function", error) from error
        try:
            packet = dump((self.function, self.arguments), parcels=parcels, enclose=self._enclose)
        except Exception as error:
            raise self._cannot("input", error) from error
        self.bytes_sent = packet.size
        return packet

    def send(self, exchange: Callable[[Request], Packet | tuple[Any]]) -> Any:
        """`exchange` returns what `answer` makes of `pack()`, or the result in a tuple if it made the call itself."""
        packet = exchange(self)
        if not isinstance(packet, Packet):
            return packet[0]
        self.bytes_sent += packet.size
        try:
            status, value, lines = load(packet)
        except Exception as error:
            raise self._cannot("result", error) from error
        for level, line in lines:
            log.log(level, "%s", line)
        if status == "done":
            return value
        if status == "missing":
            self._enclose.add(value)
            return self.send(exchange)
        if status == "raised":
            raise value.error
        raise self._cannot("function" if status == "input" and self._enclose else status, value.error) from value.error

    def _cannot(self, what: str, error: BaseException) -> TransportError:
        return TransportError(
            f"{self.name} cannot send its {what} {'from' if what == 'result' else 'to'} a worker: "
            f"{type(error).__name__}: {error}. {_WAY_OUT[what]}"
        )


class Logbook(logging.Handler):
    """Keeps a worker's log lines for its parent."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[tuple[int, str]] = deque()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, self.format(record)))

    def take(self) -> list[tuple[int, str]]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


def answer(packet: Packet, logged: Callable[[], list[tuple[int, str]]] = list) -> Packet:
    """The worker's side."""
    doing = "input"
    try:
        function, arguments = load(packet)
        doing = "raised"
        result = function(*arguments)
        doing = "result"
        return dump(("done", result, logged()), reply=True)
    except MissingParcel as missing:
        return dump(("missing", missing.args[0], []))
    except BaseException as error:
        return dump((doing, Failure(error), logged()), reply=True)
