"""A pipeline as bytes. Functions travel as fingerprints, and come back only from among those that the caller offers."""

from collections.abc import Callable
from typing import Any, TypeAlias

import msgpack

from ckptds.codec.envelope import BytesLike
from ckptds.codec.values import pack_value, unpack_value
from ckptds.core.description import pop_inputs, read_fingerprint
from ckptds.core.fingerprint import Fingerprint
from ckptds.core.stage import OPERATORS, Role, Stage
from ckptds.errors import CorruptBlobError, MismatchError, NotSerializableError

Offered: TypeAlias = list[tuple[Callable[..., Any], Fingerprint]]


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


def unpack_pipeline(packed: BytesLike, offered: Offered) -> Stage:
    stack: list[Stage] = []
    try:
        for tag, fields, functions, keys in unpack_value(packed):
            inputs = pop_inputs(tag, keys, stack)
            operator = OPERATORS[tag]
            for name, role in operator.roles.items():
                if role is Role.FUNCTION:
                    fields[name] = _find(read_fingerprint(functions[name]), offered) if name in functions else None
                elif role is Role.INPUT:
                    fields[name] = inputs.get(None, inputs)
            stack.append(operator(**fields))
            stack[-1].portable()  # What cannot be wrapped must not be unwrapped either.
        [stage] = stack
    except (CorruptBlobError, MismatchError):
        raise
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise CorruptBlobError(f"the wrapped dataset is malformed: {error}") from None
    return stage


def _find(wanted: Fingerprint, offered: Offered) -> Callable[..., Any]:
    matches = [(function, found) for function, found in offered if found.matches(wanted)]
    if not matches:
        if any(found.name == wanted.name for _, found in offered):
            raise MismatchError(
                f"the saved dataset needs the function {wanted.name} unchanged, but its code or captured values differ."
            )
        raise MismatchError(f"the saved dataset needs the function {wanted.name}. Pass it in functions=[...].")
    function, first = matches[0]
    if any(other != function and (found.partial or found.code != first.code) for other, found in matches):
        raise MismatchError(f"several functions named {wanted.name} cannot be told apart. Give them different names.")
    return function
