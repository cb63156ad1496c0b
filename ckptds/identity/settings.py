"""The captured values that can shape a function's results, which is what a restore compares.

It must stay silent for the same program in a new process. So it follows a config into helpers and local names to the
keys that are read, and leaves out what only says how or where the program runs: worker counts, folders, what is
printed, and whatever is loaded on first use.
"""

import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, TypeAlias

from ckptds.identity.bytecode import Reference, analyse
from ckptds.identity.captures import ABSENT, CONTAINERS, Captures, Links, variables_of
from ckptds.identity.content import content_digest
from ckptds.identity.data import captured_digest, is_path
from ckptds.identity.uses import Use, uses_of

_Variables: TypeAlias = dict[str, tuple[Any, Hashable]]

_ACCESS = re.compile(
    r"cache_(dir|size)|storage_options|secret|aws_session_token"
    r"|(.*_)?(password|(access|api|secret)_key(_id)?|(access|auth|hf)_token)"
)
"""Names that say how data is reached, whatever is done with the value."""
_RUNNING = re.compile(
    r"(num|n|max)_(parallel_calls|workers|jobs|procs?|processes|threads)|workers|executor|prefetch(_factor)?"
    rf"|retries|timeout|max_record_bytes|on_error|verbose|device|client_secret|session_token|{_ACCESS.pattern}"
)
"""Keywords that say how a call runs. A value of such a name that is computed with may well shape the stream."""
_RUNNING_POSITIONS: dict[Any, tuple[int | str, ...]] = {
    "map": (1, 2, "batch_size"),
    "prefetch": (0,),
    "sleep": (0,),
    "ThreadPoolExecutor": (0,),
    "Pool": (0,),
}
_REPORTING = frozenset({"print", "debug", "info", "warning", "warn", "error"})
_PLACE = re.compile(r"(.*_)?(dir|directory|folder|root|path)", re.IGNORECASE)
_TAKING_A_PLACE = frozenset({"Path", "open", "listdir", "glob", "list_files", "cache", "load"})
_MAX_ALIASES = 256


class Settings(Captures):
    """Two readings make one: the first finds what the code changes, so that the second never looks at that."""

    def __init__(self, module: Any, changed: set[Hashable] | None = None) -> None:
        super().__init__(module)
        self.is_first = changed is None
        self.left_out = changed or set()
        self.aliases: set[Hashable] = set()
        self.met_an_iterator = False

    def digests(self) -> tuple[str, str]:
        values = [captured_digest(_without_running(value)) for value, _ in self.values]
        return content_digest([self.outline, values]), content_digest(self.code)

    def add(self, value: Any, links: Links = (), *, root: bool = False) -> None:
        self.met_an_iterator |= issubclass(type(value), Iterator)
        if self.left_out.isdisjoint((*links, id(value))) and not (isinstance(value, str) and is_path(value)):
            super().add(value, links, root=root)

    def _add_stage(self, stage: Any) -> None:
        if self.is_first:
            return
        self.outline += [stage.tag, stage.data.digested(stage.arguments())]
        self.outline += [(found.name, found.settings) for found in stage.fingerprints.values()]
        self.code += [found.steps for found in stage.fingerprints.values()]

    def _add_function(self, function: FunctionType, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        analysis = analyse(function.__code__, True)
        self.code.append(analysis.bytecode)
        self.outline.append(analysis.vocabulary | analysis.members)
        self._note_changes_by_methods(arguments)
        variables = variables_of(function, arguments, keywords)
        self._read(function, variables, variables, ())

    def _note_changes(self, function: FunctionType, variables: _Variables) -> None:
        for reference in analyse(function.__code__, True).rebinds:
            self.changed.update(link for link in self._follow(variables, reference)[1][-1:] if link is not None)
        for use in uses_of(function.__code__):
            if use.changes:
                value, links = self._follow(variables, use.reference)
                if isinstance(value, CONTAINERS):
                    self.changed.add(id(value))
                    self.changed.update(link for link in links if type(link) is int)

    def _read(self, function: FunctionType, variables: _Variables, known: _Variables, way: Links) -> None:
        """Add what `function` reads of `variables`, which were reached by `way`. Its callees are found in `known`."""
        self._note_changes(function, variables)
        read: set[Reference] = set()
        for use in sorted((use for use in uses_of(function.__code__) if use.reference[0] in variables), key=_order):
            value, links = self._follow(variables, use.reference)
            links = (*way, *links)
            if value is ABSENT or _is_incidental(use, value) or not self.left_out.isdisjoint(links):
                continue
            if alias := self._alias(function, known, use, value):
                self._read_alias(*alias, value, links)
            elif use.reference not in read:
                read.add(use.reference)
                self.add(value, links)

    def _alias(
        self, function: FunctionType, known: _Variables, use: Use, value: Any
    ) -> tuple[FunctionType, str] | None:
        """The function and the name under which a value goes on, if it is assigned or handed to one of the user's."""
        if callable(value):
            return None
        if use.alias:
            return function, use.alias
        callee = self._follow(known, use.callee)[0] if use.callee and use.whole else None
        bound = isinstance(callee, MethodType)
        callee = callee.__func__ if isinstance(callee, MethodType) else callee
        if not isinstance(callee, FunctionType) or not self._looks_into(callee, False):
            return None
        code = callee.__code__
        if isinstance(use.parameter, int):
            names = code.co_varnames[: code.co_argcount][use.parameter + bound :]
            return (callee, names[0]) if names else None
        named = use.parameter in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return (callee, use.parameter) if named else None

    def _read_alias(self, function: FunctionType, name: str, value: Any, links: Links) -> None:
        key = function, name, links
        if key not in self.aliases and len(self.aliases) < _MAX_ALIASES:
            self.aliases.add(key)
            self._read(function, {name: (value, None)}, variables_of(function, (), {}), tuple(dict.fromkeys(links)))

    def _follow(self, variables: _Variables, reference: Reference) -> tuple[Any, Links]:
        """Also goes into any kind of dict, by key or by attribute. A key that is not there leads nowhere."""
        value, link = variables.get(reference[0], (ABSENT, None))
        links: Links = (link,)
        for step in reference[1:]:
            key = step[0] if type(step) is tuple else step
            if isinstance(value, dict) and (type(step) is tuple or not hasattr(type(value), step)):
                if not isinstance(key, str | int) or hasattr(type(value), "__missing__"):
                    break
                links += (id(value), (id(value), key))
                value = dict.get(value, key, getattr(value, "__dict__", {}).get(key, ABSENT))
                continue
            inner, more = super()._follow({"": (value, None)}, ("", step))
            if len(more) == 1:
                break
            value, links = inner, links + more[1:]
        return value, links


def reaches_an_iterator(function: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether a call may read from an iterator that exists before it."""
    reader = Settings(getattr(function, "__module__", None))
    with suppress(Exception):
        reader.add(function, root=True)
        reader.add(arguments)
    return reader.met_an_iterator


def _order(use: Use) -> str:
    return repr(use._replace(offset=0))


def _is_incidental(use: Use, value: Any) -> bool:
    """Whether a value only says how or where something runs, to judge by its name or by the call that takes it."""
    callee = use.callee[-1] if use.callee else ""
    if callable(value):
        return False
    if callee in _REPORTING or use.parameter in _RUNNING_POSITIONS.get(callee, ()):
        return callee != "map" or len(use.callee) > 1  # Not Python's own `map`.
    last = use.reference[-1]
    names = str(last[0] if type(last) is tuple else last), str(use.parameter)
    if _RUNNING.fullmatch(names[1]) or (_RUNNING if use.or_none else _ACCESS).fullmatch(names[0]):
        return True
    is_place = callee in _TAKING_A_PLACE or use.callee[-2:] == ("path", "join")
    return isinstance(value, str) and ((is_place and use.parameter == 0) or any(map(_PLACE.fullmatch, names)))


def _without_running(value: Any) -> Any:
    """Options that are passed on whole, as in `**options`, without those that only say how or where to run."""
    if not isinstance(value, dict) or len(value) > _MAX_ALIASES:
        return value
    return {
        key: _without_running(item) if type(item) is dict and item is not value else item
        for key, item in dict.items(value)
        if not (isinstance(key, str) and (_RUNNING.fullmatch(key) or (isinstance(item, str) and _is_place(key, item))))
    }


def _is_place(name: str, text: str) -> bool:
    return bool(_PLACE.fullmatch(name)) or is_path(text)
