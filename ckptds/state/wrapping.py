"""A pipeline as bytes. Functions travel as fingerprints, and come back only from among those that the caller offers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import msgpack
import numpy as np

from ckptds.codec.envelope import BytesLike
from ckptds.codec.values import pack_value, unpack_value
from ckptds.common import checks
from ckptds.errors import CorruptBlobError, MismatchError, NotSerializableError
from ckptds.identity.fingerprint import Fingerprint
from ckptds.kernel.context import Key
from ckptds.kernel.description import pop_inputs, read_fingerprint
from ckptds.kernel.stage import MAX_DEPTH, OPERATORS, Role, Stage

Offered: TypeAlias = list[tuple[Callable[..., Any], Fingerprint]]
T = TypeVar("T")

_MAX_BITS = 2048
_MAX_EMPTY_ROWS = 64
_MOST_WORKERS = 256
"""A blob gets no more workers than this for one stage, which changes nothing in the stream."""


class Wrapped(NamedTuple):
    """One stage as a blob gives it, before the operator has checked its arguments."""

    operator: type[Stage]
    fields: dict[str, Any]
    functions: dict[str, Fingerprint]


def functions_of(stage: Stage) -> Offered:
    return [(getattr(each, name), found) for each in stage.walk() for name, found in each.fingerprints.items()]


def pack_pipeline(stage: Stage) -> bytes:
    offered = functions_of(stage)
    listed = []
    for number, each in enumerate(stage.walk(), 1):
        try:
            for found in each.fingerprints.values():
                _find(found, offered)
            functions = {name: list(found) for name, found in each.fingerprints.items()}
            listed.append(pack_value([each.tag, each.portable(), functions, list(each.inputs)]))
        except (NotSerializableError, MismatchError) as error:
            raise NotSerializableError(f"cannot wrap stage {number} {each.op}: {error}") from None
    return b"".join([msgpack.Packer().pack_array_header(len(listed)), *listed])


def read_pipeline(packed: BytesLike, build: Callable[[Wrapped, dict[Key, T]], T]) -> T:
    """Check a packed pipeline's form, and call `build` with each stage and what it returned for that stage's inputs."""
    listed = unpack_value(packed)
    _expect(type(listed) is list, "it is not a list of stages")
    stack: list[tuple[T, int]] = []
    for item in listed:
        _expect(type(item) is list and list(map(type, item)) == [str, dict, dict, list], "a stage has the wrong form")
        tag, fields, functions, keys = item
        inputs = pop_inputs(tag, keys, stack)
        depth = 1 + max((depth for _, depth in inputs.values()), default=0)
        _expect(depth <= MAX_DEPTH, f"it is more than {MAX_DEPTH} stages deep")
        stage = _checked(OPERATORS[tag], fields, functions)
        stack.append((build(stage, {key: built for key, (built, _) in inputs.items()}), depth))
    _expect(len(stack) == 1, "its stages do not make one pipeline")
    return stack[0][0]


def _checked(operator: type[Stage], fields: dict[Any, Any], functions: dict[Any, Any]) -> Wrapped:
    op, roles = operator.op, operator.roles
    stored = {name for name, role in roles.items() if role not in (Role.FUNCTION, Role.INPUT)}
    sound = stored - operator.defaults.keys() <= fields.keys() <= stored
    sound = sound and all(roles.get(name) is Role.FUNCTION for name in functions)
    _expect(sound and all(type(name) is str for name in [*fields, *functions]), f"{op} has the wrong arguments")
    for name, value in fields.items():
        if name == "paths":  # In any other form they would be looked up, on a disk or a network.
            found = value.get("found") if type(value) is dict else None
            _expect(type(found) is list and set(map(type, found)) == {str}, f"{op} does not list its files")
        elif roles[name] is not Role.DATA:
            _check_size(f"{name} of {op}", value)
    return Wrapped(operator, fields, {name: read_fingerprint(found) for name, found in functions.items()})


def _check_size(name: str, argument: Any) -> None:
    """Operators divide their arguments and iterate over them, and a few bytes must not make that slow."""
    pending = [argument]
    while pending:
        value = pending.pop()
        if type(value) is int:
            _expect(value.bit_length() <= _MAX_BITS, f"{name} has a number of over {_MAX_BITS} bits")
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, np.ndarray | np.void):
            rows = math.prod(filter(None, value.shape))
            _expect(bool(value.nbytes) or rows <= _MAX_EMPTY_ROWS, f"{name} has an empty array of {rows} rows")
            if value.dtype.kind in "OV":
                pending.append(value.tolist())


def _expect(sound: bool, problem: str) -> None:
    if not sound:
        raise CorruptBlobError(f"the wrapped dataset is malformed: {problem}.")


def unpack_pipeline(packed: BytesLike, offered: Offered) -> Stage:
    outlines: dict[int, str] = {}

    def find(wanted: Fingerprint) -> Callable[..., Any]:
        function = _find(wanted, offered)
        if outlines.setdefault(id(function), wanted.outline) != wanted.outline:
            raise MismatchError(f"the saved dataset needs several functions named {wanted.name}. Pass them all.")
        return function

    def build(wrapped: Wrapped, inputs: dict[Key, Stage]) -> Stage:
        operator, fields, functions = wrapped
        for name, role in operator.roles.items():
            if role is Role.FUNCTION:
                fields[name] = find(functions[name]) if name in functions else None
            elif role is Role.INPUT:
                fields[name] = inputs.get(None, inputs)
        try:
            if fields.get("num_parallel_calls") is not None:
                workers = checks.whole("num_parallel_calls", fields["num_parallel_calls"])
                fields["num_parallel_calls"] = min(workers, _MOST_WORKERS)
            stage = operator(**fields)
            stage.portable()  # What cannot be wrapped must not be unwrapped either.
        except CorruptBlobError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise CorruptBlobError(f"the wrapped dataset is malformed: {error}") from None
        return stage

    return read_pipeline(packed, build)


def _find(wanted: Fingerprint, offered: Offered) -> Callable[..., Any]:
    matches = [(function, found) for function, found in offered if found.matches(wanted)]
    if not matches:
        if any(found.name == wanted.name for _, found in offered):
            raise MismatchError(
                f"the saved dataset needs the function {wanted.name} unchanged, but its code or captured values "
                "differ. Pass it as it was, or rebuild the dataset and call restore_state."
            )
        raise MismatchError(f"the saved dataset needs the function {wanted.name}. Pass it in functions=[...].")
    matches = [each for each in matches if each[1].outline == wanted.outline] or matches  # Say, by their folders.
    function, first = matches[0]
    if any(other != function and (found.partial or found[:3] != first[:3]) for other, found in matches):
        raise MismatchError(f"several functions named {wanted.name} cannot be told apart. Give them different names.")
    return function
