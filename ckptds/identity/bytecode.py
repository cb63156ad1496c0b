"""What a function's code is, and which variables it reads and changes. The results are part of the blob format."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from ckptds.identity.content import content_digest
from ckptds.identity.instructions import instructions_of

Reference: TypeAlias = tuple[Any, ...]
"""A variable, then attributes (strings) and constant keys (1-tuples): `a.b["c"]` is `("a", "b", ("c",))`."""

MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop", "popitem", "remove"}
    | {"reverse", "setdefault", "sort", "update", "__setitem__"}
)
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_ATTR")


class Analysis(NamedTuple):
    """Of a code object, with those nested in it."""

    bytecode: str
    """A digest that leaves out file names, line numbers and docstrings."""
    vocabulary: set[Any]
    """Parameters, names, operators and simple constants, which are the same on every Python."""
    members: set[Any]
    """The simple constants inside tuples and sets. Which constants are joined into those depends on the Python."""
    global_names: set[str]
    reads: set[Reference]
    rebinds: set[Reference]
    mutates: set[Reference]
    """If these turn out to be containers, the code changes them in place."""


@functools.lru_cache(maxsize=1024)
def analyse(code: CodeType, normalised: bool = sys.version_info >= (3, 14)) -> Analysis:
    """Format 1 takes the instructions of Python 3.11 to 3.13 as they come, and reads later ones as those of 3.11."""
    raw = (item for item in dis.get_instructions(code) if item.opname not in ("EXTENDED_ARG", "NOP"))
    instructions = instructions_of(code) if normalised else list(raw)
    stars = (bool(code.co_flags & inspect.CO_VARARGS), bool(code.co_flags & inspect.CO_VARKEYWORDS))
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + sum(stars)]
    found = Analysis("", set(), set(), set(), set(), set(), set())
    steps: list[Any] = [parameters, stars]
    if not code.co_name.endswith(("comp>", "__annotate__")):  # Not every Python gives these code of their own.
        found.vocabulary.add((parameters, stars))
    for item in instructions:
        value = code.co_consts[item.arg or 0] if item.opname == "KW_NAMES" else item.argval
        if isinstance(value, CodeType):
            nested = analyse(value, normalised)
            for name in Analysis._fields[1:]:
                getattr(found, name).update(getattr(nested, name))
            value = nested.bytecode
        elif item.opcode in dis.hasname or (item.opcode in dis.hasconst and type(value) in (int, float, str)):
            found.vocabulary.add(value)
        elif item.opcode in dis.hasconst:
            found.members.update(_members(value))
        elif item.opname == "BINARY_OP":
            found.vocabulary.add(item.argrepr)
        if item.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.global_names.add(value)
        elif item.opname in ("STORE_GLOBAL", "STORE_DEREF") and value not in code.co_cellvars:
            found.rebinds.add((value,))
        steps.append((item.opname, value))
    for reference, change in _references(instructions):
        found.reads.add(reference)
        if reference[-1] in MUTATORS:
            found.mutates.add(reference[:-1])
        elif change is not None and change.opname == "STORE_ATTR":
            found.rebinds.add((*reference, change.argval))
        elif change is not None:
            found.mutates.add(reference)
    found.mutates.discard(())
    return found._replace(bytecode=content_digest(steps))


def _members(constant: Any) -> list[Any]:
    if type(constant) in (tuple, frozenset):
        return [member for item in constant for member in _members(item)]
    return [constant] if type(constant) in (int, float, str) else []


def _references(instructions: list[dis.Instruction]) -> Iterator[tuple[Reference, dis.Instruction | None]]:
    """Each reference, with the instruction that changes it or something in it, if there is one."""
    # In `seen[key] += 1` and `log[key].append(x)`, the changing instruction starts where the variable does.
    changing = {
        _start(item): item
        for item in instructions
        if item.opname in _STORES or (item.opname in _ATTRIBUTE_LOADS and item.argval in MUTATORS)
    }
    for index, item in enumerate(instructions):
        if not item.opname.startswith(_LOADS):
            continue
        paired = isinstance(item.argval, tuple)  # Python 3.13 loads two locals in one instruction.
        reference, at = [item.argval[-1] if paired else item.argval], index + 1
        while True:
            following = instructions[at]
            if following.opname in _ATTRIBUTE_LOADS:
                reference.append(following.argval)
                at += 1
            elif following.opname == "LOAD_CONST" and instructions[at + 1].opname == "BINARY_SUBSCR":
                reference.append((following.argval,))
                at += 2
            else:
                break
        change = following if following.opname == "STORE_ATTR" else changing.get(_start(following if paired else item))
        yield tuple(reference), change


def _start(item: dis.Instruction) -> tuple[int | None, int | None]:
    return (item.positions.lineno, item.positions.col_offset) if item.positions else (None, None)
