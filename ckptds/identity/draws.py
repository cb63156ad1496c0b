"""Noticing, in its first few calls, that a function draws from a global random generator.

A generator whose state differs after a call is only a suspicion: the function may have seeded it first, or another
thread may have drawn. So the calls after that are traced, which shows what this very thread does.
"""

import random
import sys
import threading
import warnings
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ckptds.common.callers import is_in
from ckptds.errors import CheckpointWarning
from ckptds.identity.bytecode import Reference
from ckptds.identity.captures import ABSENT, attribute_of
from ckptds.identity.instructions import instructions_of
from ckptds.identity.uses import uses_of

WATCHED_CALLS = 32
_MAX_EVENTS = 100_000
"""Tracing gives up after this many steps of one call."""
_WAITING = ("threading", "queue", "selectors", "concurrent.futures")
"""A thread that is in one frame of these modules before and after a call has only waited."""

_PYTHON, _NUMPY, _TORCH = "random", "np.random", "torch"
_SEEDING = frozenset({"seed", "setstate", "set_state", "manual_seed", "set_rng_state"})
_TORCH_FUNCTIONS = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal", "poisson"}
    | {"_standard_gamma", "_sample_dirichlet", "binomial"}
)
_TORCH_METHODS = frozenset(
    {"bernoulli", "multinomial", "bernoulli_", "uniform_", "normal_", "random_", "exponential_", "geometric_"}
    | {"cauchy_", "log_normal_", "manual_seed", "set_rng_state"}
)


class DrawWatch:
    """Calls a function, and warns with `subject` and `advice` if it draws. Once `left` is 0, it only calls."""

    def __init__(self, subject: str, advice: str) -> None:
        self.left = WATCHED_CALLS
        self._subject, self._advice = subject, advice
        self._suspected = False
        self._unwarned = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return DrawWatch, (self._subject, self._advice)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.left <= 0:
            return function(*arguments)
        self.left -= 1
        trace = _Trace() if self._suspected else None
        others = _other_threads() if trace else []
        before = _states()
        result = trace.call(function, arguments) if trace else function(*arguments)
        changed = [name for name, state in _states().items() if before.get(name, state) != state]
        if changed and not self._suspected:  # One call alone proves little: it may have built a model, for instance.
            self._suspected, self.left = True, self.left + 1
        if trace:
            alone = others == _other_threads() and all(is_in(frame, *_WAITING) for frame in others)
            if drawn := [each for each in changed if each not in trace.seeded and (alone or each in trace.drawn)]:
                self._warn(drawn)
        return result

    def _warn(self, libraries: list[str]) -> None:
        self.left = 0
        if self._unwarned.acquire(blocking=False):
            warnings.warn(
                f"{self._subject} draws from the global generator of {' and '.join(libraries)}, so a restore will not "
                f"continue the same stream. {self._advice}",
                CheckpointWarning,
                stacklevel=3,
            )


def _other_threads() -> list[FrameType]:
    """The innermost frame of each."""
    frames = sys._current_frames()
    others = (each.ident for each in threading.enumerate() if each.ident != threading.get_ident())
    return [frames[ident] for ident in others if ident in frames]


def _states() -> dict[str, Any]:
    states: dict[str, Any] = {_PYTHON: random.getstate()}
    if generator := _numpy_generator():
        state = generator.get_state(legacy=False)
        words = [item.tobytes() if hasattr(item, "tobytes") else item for item in state["state"].values()]
        states[_NUMPY] = state["has_gauss"], words
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        states[_TORCH] = generator.get_state().numpy().tobytes()
    return states


def _numpy_generator() -> Any:
    return getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)


class _Trace:
    """Which global generators this thread seeds and draws from, going by the names that its instructions load."""

    def __init__(self) -> None:
        self.drawn: set[str] = set()
        self.seeded: set[str] = set()
        self._events = 0
        self._names = _SEEDING | _TORCH_FUNCTIONS | _TORCH_METHODS | {*dir(random.Random), *dir(_numpy_generator())}
        self._names -= {"getstate", "get_state", *dir(object)}
        self._frames: set[FrameType] = set()
        self._sites: dict[CodeType, dict[int, Reference]] = {}

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        debugger = sys.gettrace()
        unused: Any = (None for _ in ())
        unused.gi_frame.f_trace_opcodes = True  # Python 3.12 reports no instructions unless it has been told before.
        sys.settrace(self._enter)
        try:
            return function(*arguments)
        finally:
            self._stop(debugger)

    def _stop(self, successor: Any = None) -> None:
        """Early releases of Python 3.12 crash if a frame asks for instructions while only other threads trace."""
        while self._frames:
            self._frames.pop().f_trace_opcodes = False
        sys.settrace(successor)

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._events += 1
        if self._events > _MAX_EVENTS:
            self._stop()
            return None
        if frame.f_code not in self._sites:
            self._sites[frame.f_code] = self._find_sites(frame)
        if not self._sites[frame.f_code]:
            return None
        self._frames.add(frame)
        frame.f_trace = self._step
        frame.f_trace_opcodes = True
        return self._step

    def _find_sites(self, frame: FrameType) -> dict[int, Reference]:
        """By offset, what may lead to a generator. A method that only torch has stands alone, after an empty name."""
        code = frame.f_code
        renamed = {name for name in code.co_names if _owner(frame.f_globals.get(name))}
        if not renamed and self._names.isdisjoint(code.co_names):
            return {}
        sites = {
            use.offset: use.reference
            for use in uses_of(code, False)
            if use.reference[-1] in self._names or use.reference[-1] in renamed
        }
        methods = (item for item in instructions_of(code) if item.opname in ("LOAD_ATTR", "LOAD_METHOD"))
        return sites | {item.offset: ("", item.argval) for item in methods if item.argval in _TORCH_METHODS}

    def _step(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._events += 1
        if self._events > _MAX_EVENTS:
            self._stop()
        elif event == "return":  # A generator may go on in another thread.
            frame.f_trace_opcodes = False
            self._frames.discard(frame)
        elif event == "opcode" and (reference := self._sites[frame.f_code].get(frame.f_lasti)):
            library, name = _resolve(frame, reference)
            if name in _SEEDING:
                self.seeded.add(library)
            elif library != _TORCH or not _passes_a_generator(frame.f_code):
                self.drawn.add(library)
        return self._step


def _resolve(frame: FrameType, reference: Reference) -> tuple[str, Any]:
    """The library whose global generator a reference leads to, or "", and the name of the function."""
    root, name = reference[0], reference[-1]
    if not root:
        return _TORCH, name
    owner, value = None, frame.f_locals.get(root, frame.f_globals.get(root, ABSENT))
    for step in reference[1:]:
        owner, value = value, attribute_of(value, step) if type(step) is str else ABSENT
    if owner is not None and owner is sys.modules.get("torch"):
        return _TORCH, name
    if library := _library(owner):
        return library, name
    return (library, value.__name__) if (library := _owner(value)) else ("", name)


def _library(generator: Any) -> str:
    if generator is None:
        return ""
    return _PYTHON if generator is vars(random)["seed"].__self__ else _NUMPY if generator is _numpy_generator() else ""


def _owner(function: Any) -> str:
    """The library whose global generator this function works on, or ""."""
    if not type(function).__name__.endswith(("method", "function")):
        return ""
    module = sys.modules.get("numpy.random")
    if any(function is getattr(module, name, None) for name in ("seed", "set_state", "sample", "ranf")):
        return _NUMPY
    name = getattr(function, "__name__", "")
    if name in _TORCH_FUNCTIONS | _TORCH_METHODS and function is vars(sys.modules.get("torch", sys)).get(name):
        return _TORCH
    return "" if name in ("getstate", "get_state") else _library(getattr(function, "__self__", None))


def _passes_a_generator(code: CodeType) -> bool:
    return any(type(constant) is tuple and "generator" in constant for constant in code.co_consts)
