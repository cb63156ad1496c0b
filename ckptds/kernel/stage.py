"""A stage is a frozen description of one operator: its arguments, its inputs and what follows from them.

Its fields are the one source of its `repr`, its identity in a state and its wrapped form.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ckptds.common import checks
from ckptds.common.lazy import lazy
from ckptds.common.sharing import sharing
from ckptds.identity.fingerprint import Fingerprint, fingerprint, function_name, refreshed
from ckptds.kernel.changes import REBUILD, Accepted, Bears, Change, Effect, Refusal, Switch
from ckptds.kernel.chunk import Chunk
from ckptds.kernel.context import Context, Key
from ckptds.kernel.cursor import Cursor
from ckptds.kernel.data import Arguments, Data
from ckptds.kernel.facts import Facts
from ckptds.kernel.layout import Layout, Snapshot

if TYPE_CHECKING:
    from ckptds.kernel.stations import Station

Indices: TypeAlias = NDArray[np.int64]

MAX_DEPTH = 128
"""The longest chain of stages."""

OPERATORS: dict[str, type[Stage]] = {}
"""Every stage class that can appear in a blob, by its `tag`."""


class Role(Enum):
    SHAPING = auto()
    """Shapes the stream, so a restore compares it."""
    RUNNING = auto()
    """Changes only how the stream is made, so it leaves no trace in a state."""
    NOTED = auto()
    """Decides only what becomes of bad records. A state notes it, but no digest has it, and a restore may change it."""
    DATA = auto()
    """A source's data. A restore compares what `Stage.data` says about it."""
    FUNCTION = auto()
    """A user's function, or None. A restore compares its fingerprint, and warns."""
    INPUT = auto()
    """A stage, or a dict of stages."""


class _Field(NamedTuple):
    check: checks.Check
    role: Role
    default: Any


_REQUIRED: Any = object()


def arg(check: checks.Check = checks.anything, role: Role = Role.SHAPING, *, default: Any = _REQUIRED) -> Any:
    """Declare a field. `check` validates and normalises it, and must accept its own results.

    A field that has its `default` is left out of states, wrapped datasets and `repr`. That is how an operator gains an
    argument while the blobs of earlier releases still match it.
    """
    return _Field(check, role, default)


class Stage:
    op: ClassVar[str]
    """The name in messages. Setting it registers the class."""
    tag: ClassVar[str]
    """The name in blobs: `op`, unless two classes share that. Empty for a stage that only plans make."""
    layout: ClassVar[Layout | None] = None
    transparent: ClassVar[bool] = False
    """Leaves no trace in a state."""
    optional: ClassVar[bool] = False
    """Keeps nothing in snapshots, so `adapt=True` lets it be added or removed."""
    bears: ClassVar[Bears] = {}
    """What each effect of a change upstream becomes in this stage's stream. One that is missing is refused."""
    divides: ClassVar[bool] = False
    """It takes one share of its input by index, and passes over the others unread."""
    clock: ClassVar[str | Callable[[Station], int]] = ""
    """The field of the snapshot, or a function of its station, by which its adapted arguments switch."""
    data: ClassVar[Data] = Data()
    """How its DATA fields are identified, compared and shown."""
    switches: Mapping[str, tuple[Switch, ...]] = {}
    """The old values of adapted arguments, by name. Only the copy of a stage that a restore runs has any."""
    roles: ClassVar[dict[str, Role]] = {}
    defaults: ClassVar[dict[str, Any]] = {}
    _required: ClassVar[list[str]] = []
    _fields: ClassVar[dict[str, _Field]] = {}

    def __init_subclass__(cls) -> None:
        # Not dataclasses, whose generated code would more than double the time that `import ckptds` takes.
        bases = [base for base in reversed(cls.__mro__[1:]) if issubclass(base, Stage)]
        cls._fields = {name: field for base in bases for name, field in base._fields.items()}
        for name, field in list(vars(cls).items()):
            if isinstance(field, _Field):
                cls._fields[name] = field
                delattr(cls, name)
        cls.roles = {name: field.role for name, field in cls._fields.items()}
        cls.defaults = {name: field.default for name, field in cls._fields.items() if field.default is not _REQUIRED}
        cls._required = [name for name in cls._fields if name not in cls.defaults]
        if "op" in vars(cls):
            cls.tag = vars(cls).get("tag", cls.op)
            if cls.tag:
                OPERATORS[cls.tag] = cls

    def __init__(self, *positional: Any, **named: Any) -> None:
        """Takes the fields in the order of their declaration, except those with a default, which must be named."""
        given = dict(zip(self._required, positional, strict=False), **named)
        counted = len(positional) + len(named) == len(given)
        given = self.defaults | given
        if given.keys() != self._fields.keys() or not counted:
            raise TypeError(f"{type(self).__name__} takes exactly the fields {', '.join(self._fields)}")
        values = vars(self)
        try:
            for name, (check, _, _) in self._fields.items():
                values[name] = check(name, given[name])
            self.validate()
        except (TypeError, ValueError) as error:
            if type(error) not in (TypeError, ValueError):
                raise
            raise type(error)(f"{self.op}: {error}") from error.__cause__
        if self.facts.depth > MAX_DEPTH:
            raise ValueError(f"{self.op}: a pipeline may be at most {MAX_DEPTH} stages deep")
        for stage in self.inputs.values():
            for check_follower in stage.facts.checks:
                check_follower(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "facts"}

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a stage is frozen")

    def validate(self) -> None:
        """Check what involves several fields."""

    # Running.

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        """A cursor at `state`, or at the start if that is None. Only `Context.open` calls this."""
        raise NotImplementedError

    def fetch(self, ctx: Context, indices: Indices) -> Chunk:
        """The elements at `indices`, computed only when the chunk is asked for them. For an indexable stage."""
        raise NotImplementedError

    # The tree.

    @property
    def inputs(self) -> Mapping[Key, Stage]:
        return {}

    @lazy
    def facts(self) -> Facts:
        return Facts(self)

    @cached_property
    def token(self) -> object:
        """An object that identifies this stage. Copies made after the first use share it, so it survives plans."""
        return object()

    def walk(self) -> Iterator[Stage]:
        """Every stage of the pipeline, sources first."""
        for stage in self.inputs.values():
            yield from stage.walk()
        yield self

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes replaced, unchecked. Whatever is `lazy` is worked out anew."""
        copy = object.__new__(kind := type(self))
        kept = {name: value for name, value in vars(self).items() if not isinstance(getattr(kind, name, None), lazy)}
        vars(copy).update(kept, **changes)
        return copy

    def with_inputs(self, inputs: Mapping[Key, Stage]) -> Self:
        if all(inputs[key] is stage for key, stage in self.inputs.items()):
            return self
        [name] = self.fields(Role.INPUT)
        return self.replace(**{name: inputs.get(None) or dict(inputs)})

    # Rules for `adapt=True`. They are class methods, so that two blobs can be compared without their datasets.

    @classmethod
    def accept(cls, change: Change) -> Accepted | Refusal:
        """Whether a run can go on after a change of this stage. An edited function acts like other values upstream."""
        if cls.roles.get(change.name) is Role.FUNCTION:
            return Accepted(cls.bears.get(Effect.VALUES, Effect.DOUBT))
        return Refusal()

    @classmethod
    def bear(cls, effect: Effect, saved: Station) -> Accepted | Refusal:
        """Whether a run can go on after a change upstream, which has `effect` on this stage's input."""
        if effect not in cls.bears:
            return Refusal(f"{saved.node.name} cannot go on after such a change. {REBUILD}")
        return Accepted(cls.bears[effect])

    @classmethod
    def check_old(cls, name: str, value: Any) -> Any:
        """Check a value that `accept` asked to remember, as a blob gives it. This serves for integers."""
        if type(value) is not int:
            raise TypeError(f"{name} must be an integer")
        return cls._fields[name].check(name, value)

    # Identity.

    def fields(self, *roles: Role) -> dict[str, Any]:
        """The fields of these roles, without those that have their default."""
        values = {name: getattr(self, name) for name, role in self.roles.items() if role in roles}
        return {name: value for name, value in values.items() if not self._is_default(name, value)}

    def _is_default(self, name: str, value: Any) -> bool:
        default = self.defaults.get(name, _REQUIRED)
        return type(value) is type(default) and bool(value == default)

    def arguments(self) -> Arguments:
        """What a state says about this stage, apart from its functions."""
        return self.fields(Role.SHAPING, Role.NOTED) | self.data.identify(self)

    @lazy
    def fingerprints(self) -> dict[str, Fingerprint]:
        with sharing():  # A function may capture a dataset of files, which each reading of it describes.
            return {name: fingerprint(each) for name, each in self.fields(Role.FUNCTION).items() if each is not None}

    def portable(self) -> dict[str, Any]:
        """The fields that `wrap_dataset` stores through the codec. Raises `NotSerializableError` if it must not."""
        return self.fields(Role.SHAPING, Role.NOTED, Role.RUNNING, Role.DATA)

    def __repr__(self) -> str:
        shown = self.data.summary(self)
        for name, value in self.fields(Role.FUNCTION, Role.SHAPING, Role.NOTED, Role.RUNNING).items():
            if value is not None and value is not False and (name != "executor" or value != "thread"):
                is_function = self.roles.get(name) is Role.FUNCTION
                shown.append(function_name(value) if is_function else f"{name}={reprlib.repr(value)}")
        return render(self.op, shown, {key: repr(stage) for key, stage in self.inputs.items()})


def look_at_functions(pipeline: Stage) -> None:
    """Fingerprint the pipeline's functions as they are now. The program may have changed what they capture."""
    for stage in pipeline.walk():
        if known := vars(stage).get("fingerprints"):
            with sharing():
                vars(stage)["fingerprints"] = {name: refreshed(known[name], getattr(stage, name)) for name in known}
        _ = stage.fingerprints


def runs_user_code(stage: Stage) -> bool:
    return stage.data.is_opaque(stage) or any(each is not None for each in stage.fields(Role.FUNCTION).values())


def render(op: str, arguments: list[str], inputs: Mapping[Key, str]) -> str:
    """A pipeline as a chain of calls, given its last stage and its rendered inputs."""
    if None in inputs:
        return f"{inputs[None]}.{op}({', '.join(arguments)})"
    named = [text if isinstance(key, int) else f"{key}={text}" for key, text in inputs.items()]
    return f"{op}({', '.join(named + arguments)})"


def stage_of(name: str, dataset: Any) -> Stage:
    """The stage behind a `Dataset`; a check for arguments and for what users' functions return."""
    stage = dataset if isinstance(dataset, Stage) else getattr(dataset, "_stage", None)
    if not isinstance(stage, Stage):
        raise TypeError(f"{name} must be a Dataset, but got {reprlib.repr(dataset)}")
    return stage


def spread(function: Callable[..., Any], element: Any) -> Any:
    """Call a user's function as tf.data does: a plain tuple is spread over its arguments."""
    return function(*element) if type(element) is tuple else function(element)


class RecordSource(Stage):
    """A source that can go on exactly after a record that does not parse."""

    lenient = False
    """It yields a `Failed` for such a record, in place of raising."""


class Unary(Stage):
    """A stage with one input."""

    input: Stage = arg(stage_of, Role.INPUT)

    @property
    def inputs(self) -> Mapping[Key, Stage]:
        return {None: self.input}


def _sources(name: str, sources: Any) -> dict[Key, Stage]:
    if not isinstance(sources, dict) or not sources:
        raise ValueError(f"{name} must hold at least one Dataset")
    for key in sources:
        if type(key) not in (int, str):
            raise TypeError(f"{name} must be named by strings, but one is named {reprlib.repr(key)}")
    return {key: stage_of(f"each of {name}", source) for key, source in sources.items()}


class Nary(Stage):
    """A stage with several inputs, each known by a position or a name."""

    datasets: dict[Key, Stage] = arg(_sources, Role.INPUT)

    @property
    def inputs(self) -> Mapping[Key, Stage]:
        return self.datasets
