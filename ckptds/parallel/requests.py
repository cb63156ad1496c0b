"""Calling one of this package's functions in another process: the request, and the worker's answer."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from ckptds.common.messages import log
from ckptds.errors import CheckpointWarning
from ckptds.parallel.failures import Failure, TransportError
from ckptds.parallel.module_globals import ModuleGlobals
from ckptds.parallel.pickling import Missing, Packet, Pickled, Recent, dump, load

WARNING = -1
"""In place of a log line's level: the line is a `CheckpointWarning`."""
_REFRESHED_BYTES = 64 << 20

_WAY_OUT = {
    "function": (
        "Create what cannot be pickled (a lock, an open file, a connection) inside the function, and define the "
        "function in the main script or in a module that workers can import; or use executor='thread'."
    ),
    "input": "Pass values that can be pickled, or use executor='thread'.",
    "result": "Return values that can be pickled, or use executor='thread'.",
}


class Program:
    """The user's functions, and the module globals that they read, as a stage's workers are sent them.

    `local` workers are on this machine.
    """

    def __init__(self, *, local: bool) -> None:
        self.local = local
        self.globals = ModuleGlobals()
        self.lock = threading.Lock()
        """Guards `globals`."""
        self._functions = Recent()

    def pickled(self, function: Any) -> Pickled:
        pickled: Pickled = self._functions.get(id(function), partial(Pickled, function, self.local))
        return pickled

    def refresh(self) -> None:
        """Between epochs: look at everything again, unless it is large. Only what has changed is sent again."""
        self._functions.forget(lambda pickled: len(pickled.body) < _REFRESHED_BYTES)
        if self.globals.size < _REFRESHED_BYTES:
            self.globals = ModuleGlobals()


class Request:
    """The arguments of `Pool.call`."""

    def __init__(
        self, name: str, function: Callable[..., Any], arguments: Any, shared: Sequence[Any], program: Program
    ) -> None:
        self.name = name
        self.function = function
        self.arguments = arguments
        self._shared = shared
        self._program = program
        self._enclose: set[Hashable] = set()
        self._size = 0

    def pack(self) -> Packet:
        program, found = self._program, self._program.globals
        try:
            shared = {id(each): program.pickled(each) for each in self._shared}
            with program.lock:
                found.follow(each for pickled in shared.values() for each in pickled.reached)
                listing, bodies = found.listing, found.bodies(self._enclose, local=program.local)
            if listing:
                shared[id(listing)] = program.pickled(listing)
        except Exception as error:
            raise self._cannot("function", error) from error
        try:
            message = listing, bodies, self.function, self.arguments
            packet = dump(message, local=program.local, shared=shared, enclose=self._enclose)
        except Exception as error:
            raise self._cannot("input", error) from error
        with program.lock:
            found.follow(packet.reached)
        if found.listing is not listing:  # The inputs have brought code of their own.
            return self.pack()
        self._size = packet.size
        return packet

    def send(self, exchange: Callable[[Request], Packet | tuple[Any]]) -> tuple[Any, int]:
        """The result, and how many bytes travelled.

        `exchange` returns what `answer` makes of `pack()`, or the result in a tuple if it made the call itself.
        """
        packet = exchange(self)
        if not isinstance(packet, Packet):
            return packet[0], 0
        try:
            status, value, lines = load(packet)
        except Exception as error:
            raise self._cannot("result", error) from error
        for level, line in lines:
            if level == WARNING:
                warnings.warn(line, CheckpointWarning, stacklevel=1)
            else:
                log.log(level, "%s", line)
        if status == "done":
            return value, self._size + packet.size
        if status == "missing":
            self._enclose.update(value)
            return self.send(exchange)
        if status == "raised":
            raise value.error
        raise self._cannot("function" if status == "input" and self._enclose else status, value.error) from value.error

    def _cannot(self, what: str, error: BaseException) -> TransportError:
        return TransportError(
            f"{self.name} cannot send its {what} {'from' if what == 'result' else 'to'} a worker: "
            f"{type(error).__name__}: {error}. {_WAY_OUT[what]}"
        )


def answer(packet: Packet, logged: Callable[[], list[tuple[int, str]]] = list) -> Packet:
    """The worker's side."""
    doing = "input"
    try:
        listing, bodies, function, arguments = load(packet)
        if listing:
            listing.apply(bodies)
        doing = "raised"
        result = function(*arguments)
        doing = "result"
        return dump(("done", result, logged()), reply=True)
    except Missing as missing:
        return dump(("missing", missing.args, []))
    except BaseException as error:
        return dump((doing, Failure(error), logged()), reply=True)
