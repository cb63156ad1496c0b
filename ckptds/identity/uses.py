"""What a function does with each variable that it reads: changes it, hands it to a call, or gives it another name."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from ckptds.identity.bytecode import MUTATORS, Reference
from ckptds.identity.instructions import instructions_of

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_FAST")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("PRECALL",) if sys.version_info < (3, 12) else ("CALL", "CALL_KW")
_STORES = {"STORE_ATTR": 0, "STORE_SUBSCR": 1, "DELETE_SUBSCR": 1, "STORE_SLICE": 2}
"""How many values lie above the one that each of these changes."""
_COMBINING = ("BINARY_", "BUILD_", "FORMAT_", "CONVERT_VALUE")
_AROUND_A_TEST = ("COPY", "TO_BOOL", "NOT_TAKEN", "POP_TOP")
_LONGEST_EXPRESSION = 256


class Use(NamedTuple):
    reference: Reference
    offset: int
    """Of the instruction that loads the variable."""
    changes: bool = False
    """It changes the value in place."""
    alias: str = ""
    """The local variable that it is assigned to."""
    callee: Reference = ()
    """The function that it is an argument of. If that is the method of some result, its first item is empty."""
    parameter: int | str = ""
    """That argument's position or keyword."""
    whole: bool = True
    """The argument is the value itself, and not something made from it."""
    or_none: bool = False
    """It is followed by `or None`."""


@functools.lru_cache(maxsize=1024)
def uses_of(code: CodeType, nested: bool = True) -> tuple[Use, ...]:
    """In this code and, with `nested`, in the functions and classes that it defines."""
    found = list(_Code(code).uses())
    for constant in code.co_consts if nested else ():
        if isinstance(constant, CodeType):
            found += uses_of(constant)
    return tuple(found)


class _Code:
    def __init__(self, code: CodeType) -> None:
        self.items = instructions_of(code)
        self.effects = [dis.stack_effect(item.opcode, item.arg, jump=False) for item in self.items]
        self.ending_at: dict[int, Reference] = {}

    def uses(self) -> Iterator[Use]:
        for index, item in enumerate(self.items):
            if item.opname in _LOADS:
                reference, end = self._reference(index)
                self.ending_at[end - 1] = reference
                if reference[-1] in MUTATORS and len(reference) > 1:
                    yield Use(reference[:-1], item.offset, changes=True)
                yield self._use(Use(reference, item.offset), index, end)

    def _reference(self, start: int) -> tuple[Reference, int]:
        """The reference that begins at an instruction, and the index after its end."""
        items, reference, at = self.items, [self.items[start].argval], start + 1
        while True:
            item, following = items[at], items[min(at + 1, len(items) - 1)]
            key = at + 1 + (following.opname == "PUSH_NULL")
            gets = item.opname in _ATTRIBUTE_LOADS and item.argval == "get" and items[key].opname == "LOAD_CONST"
            if gets and (end := self._after_get(key)):
                reference.append((items[key].argval,))
                at = end
            elif item.opname in _ATTRIBUTE_LOADS:
                reference.append(item.argval)
                at += 1
            elif item.opname == "LOAD_CONST" and following.opname == "BINARY_SUBSCR":
                reference.append((item.argval,))
                at += 2
            else:
                break
        if items[at].opname == "CONTAINS_OP" and items[start - 1].opname == "LOAD_CONST":
            reference.append((items[start - 1].argval,))
        return tuple(reference), at

    def _after_get(self, key: int) -> int:
        """Where `.get("key", ...)` ends, or 0 if that constant is only a part of the key."""
        for at, above, whole in self._carried(key + 1):
            if self._parameter(at, above) is not None:
                return (at + 1 + (self.items[at].opname == "PRECALL")) * whole
        return 0

    def _carried(self, start: int) -> Iterator[tuple[int, int, bool]]:
        """Follows the top of the stack, and what is computed from it, until that is dropped.

        For each instruction: its index, how many values lie above ours, and whether ours is still the original.
        """
        at, above, whole = start, 0, True
        while at < min(start + _LONGEST_EXPRESSION, len(self.items)):
            yield at, above, whole
            item = self.items[at]
            if item.opname.startswith(("RETURN", "JUMP_BACKWARD", "FOR_ITER")):
                return
            combines = item.opname.startswith(_COMBINING)
            whole &= not (item.opname in _ATTRIBUTE_LOADS and not above)
            above += self.effects[at]
            whole &= not (combines and above <= 0)
            if above < 0 and not combines:
                return
            at, above = item.argval if item.opname == "JUMP_FORWARD" else at + 1, max(above, 0)

    def _parameter(self, at: int, above: int) -> int | str | None:
        """If the instruction is a call that takes the value with `above` others on top of it: as which argument."""
        item, before = self.items[at], self.items[at - 1]
        above -= item.opname == "CALL_KW"
        if item.opname not in _CALLS or above >= item.argval:
            return None
        keywords = before.argval if item.opname == "CALL_KW" or before.opname == "KW_NAMES" else ()
        parameter: int | str = keywords[-1 - above] if above < len(keywords) else item.argval - 1 - above
        return parameter

    def _use(self, use: Use, start: int, end: int) -> Use:
        if self.items[end].opname in ("STORE_FAST", "STORE_DEREF"):
            return use._replace(alias=self.items[end].argval)
        if self._is_or_none(end):
            return use._replace(or_none=True)
        called = sys.version_info >= (3, 13) and self.items[end].opname == "PUSH_NULL"
        if called or sum(self.effects[start:end]) != 1:  # What is about to be called comes with a second value.
            return use
        indexed = True  # What is carried is the value or something inside it.
        for at, above, whole in self._carried(end):
            item = self.items[at]
            augmented = item.opname in _STORES and self.items[at - 1].opname == "SWAP"
            if item.opname in _STORES and indexed and above == _STORES[item.opname] + augmented:
                return use._replace(changes=item.opname != "STORE_ATTR" or not whole)
            if item.opname in _ATTRIBUTE_LOADS and item.argval in MUTATORS and indexed and not above:
                return use._replace(changes=True)
            if (parameter := self._parameter(at, above)) is not None:
                return use._replace(callee=self._callee(at), parameter=parameter, whole=whole)
            if item.opname.startswith(_COMBINING) and above + self.effects[at] <= 0:
                indexed &= item.opname == "BINARY_SUBSCR" and above == 1
        return use

    def _is_or_none(self, start: int) -> bool:
        match [each for each in self.items[start : start + 6] if each.opname not in _AROUND_A_TEST]:
            case [test, other, *_] if "IF_TRUE" in test.opname:
                return other.opname == "LOAD_CONST" and other.argval is None
        return False

    def _callee(self, call: int) -> Reference:
        """Goes back over a call's arguments, to where its function was loaded."""
        item = self.items[call]
        left, at = item.argval + (item.opname == "CALL_KW"), call - 1
        while at >= 0 and (left or self.items[at].opname == "PUSH_NULL"):
            if self.items[at].opcode in dis.hasjrel:
                return ("", "")
            left -= self.effects[at] if left else 0
            at -= 1
        named = self.items[at].argval if self.items[at].opname in _ATTRIBUTE_LOADS else ""
        return self.ending_at.get(at, ("", named))
