"""A function's instructions in one form, whatever the Python and however the source is laid out in lines."""

import bisect
import dis
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

_SILENT = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN"})
_SYNONYMS = {"LOAD_SMALL_INT": "LOAD_CONST", "LOAD_FAST_BORROW": "LOAD_FAST", "LOAD_FAST_CHECK": "LOAD_FAST"}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
"""From Python 3.13 on, these stand for two instructions that happen to be on one line."""
_CLASS_NOTES = ("__firstlineno__", "__static_attributes__", "__classdictcell__", "__annotate_func__")


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """A jump's `argval` is the index of its target in the list."""
    listed: list[dis.Instruction] = []
    for item in dis.get_instructions(code):
        if item.opname == "STORE_NAME" and item.argval in _CLASS_NOTES:
            listed.pop()
        elif item.opname == "RAISE_VARARGS" and code.co_name == "__annotate__":  # The end of the compiler's own part.
            listed.clear()
        elif item.opname not in _SILENT:
            listed += _plain(item, code)
    offsets = [item.offset for item in listed]
    listed = [
        item._replace(argval=bisect.bisect_left(offsets, item.argval)) if item.opcode in dis.hasjrel else item
        for item in listed
    ]
    if sys.version_info >= (3, 14) and code.co_name != "__annotate__":
        _wrap_constant_keys(listed)
    return listed


def _wrap_constant_keys(listed: list[dis.Instruction]) -> None:
    """Before Python 3.14 the keys of `{"a": x, "b": y}` were one tuple, and so no simple constants."""
    depth = 0
    depth_at: dict[int, int] = {}
    first_in_slot: dict[int, int] = {}
    for index, item in enumerate(listed):
        depth = depth_at.get(index, depth)
        if item.opname == "BUILD_MAP" and item.argval > 1:
            keys = [first_in_slot.get(slot, index) for slot in range(depth - 2 * item.argval, depth, 2)]
            if all(listed[key].opname == "LOAD_CONST" for key in keys):
                for key in keys:
                    listed[key] = listed[key]._replace(argval=(listed[key].argval,))
        if item.opcode in dis.hasjrel:
            depth_at[item.argval] = depth + dis.stack_effect(item.opcode, item.arg, jump=True)
        after = depth + dis.stack_effect(item.opcode, item.arg, jump=False)
        first_in_slot.update(dict.fromkeys(range(depth, after), index))
        depth = after


def _plain(item: dis.Instruction, code: CodeType) -> Iterator[dis.Instruction]:
    def named(opname: str, value: Any) -> dis.Instruction:
        opcode = dis.opmap.get(opname, item.opcode)
        return item._replace(opname=opname, opcode=opcode, argval=value, argrepr="")

    if item.opname in _PAIRS:
        yield from map(named, _PAIRS[item.opname], item.argval)
    elif item.opname in _SYNONYMS:
        yield named(_SYNONYMS[item.opname], item.argval)
    elif item.opname == "BINARY_OP" and item.argrepr == "[]":
        yield named("BINARY_SUBSCR", None)
    elif item.opname == "KW_NAMES":
        yield item._replace(argval=code.co_consts[item.arg or 0])
    elif item.opname == "LOAD_CONST" and type(item.argval) is slice:
        yield from (named("LOAD_CONST", part) for part in (item.argval.start, item.argval.stop, item.argval.step))
        yield named("BUILD_SLICE", 3)._replace(arg=3)
    else:
        yield item
