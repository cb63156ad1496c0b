"""A stage is a frozen description of one operator: its arguments, its inputs and what follows from them.

Its fields are the one source of its `repr`, its identity in a state and its wrapped form.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ckptds.core import checks
from ckptds.core.cardinality import INFINITE, UNKNOWN
from ckptds.core.context import Context, Key
from ckptds.core.cursor import Cursor
from ckptds.core.fingerprint import Fingerprint, fingerprint, function_name
from ckptds.core.layout import Layout, Snapshot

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
    DATA = auto()
    """A source's data. A restore compares what `Stage.identify` says about it."""
    FUNCTION = auto()
    """A user's function, or None. A restore compares its fingerprint, and warns."""
    INPUT = auto()
    """A stage, or a dict of stages."""


class _Field(NamedTuple):
    check: checks.Check
    role: Role


def arg(check: checks.Check = checks.anything, role: Role = Role.SHAPING) -> Any:
    """Declare a field. `check` validates and normalises it, and must accept its own results."""
    return _Field(check, role)


class Lineage(NamedTuple):
    """What upstream stages add to the key of `random_map`."""

    random_maps: int = 0
    shards: tuple[tuple[int, int], ...] = ()


class Stage:
    op: ClassVar[str]
    """The name in messages. Setting it registers the class."""
    tag: ClassVar[str]
    """The name in blobs: `op`, unless two classes share that."""
    layout: ClassVar[Layout | None] = None
    transparent: ClassVar[bool] = False
    """Leaves no trace in a state."""
    optional: ClassVar[bool] = False
    """Keeps nothing in snapshots, so `adapt=True` lets it be added or removed."""
    adaptable: ClassVar[tuple[str, str] | None] = None
    """The argument that `adapt=True` may change, and the field of the snapshot that is its clock."""
    follows_distribute: ClassVar[bool] = False
    external: ClassVar[bool] = False
    """Its identity needs I/O, so it is taken when a cursor opens and not when a state is saved."""
    advice: ClassVar[str] = ""
    """Added to the message when a restore finds this stage's arguments changed."""
    roles: ClassVar[dict[str, Role]] = {}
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
        if "op" in vars(cls):
            cls.tag = vars(cls).get("tag", cls.op)
            OPERATORS[cls.tag] = cls

    def __init__(self, *positional: Any, **named: Any) -> None:
        """Takes every field, in the order of declaration."""
        given = dict(zip(self._fields, positional, strict=False), **named)
        if given.keys() != self._fields.keys() or len(positional) + len(named) != len(given):
            raise TypeError(f"{type(self).__name__} takes exactly the fields {', '.join(self._fields)}")
        values = vars(self)
        try:
            for name, (check, _) in self._fields.items():
                values[name] = check(name, given[name])
            self.validate()
        except (TypeError, ValueError) as error:
            if type(error) not in (TypeError, ValueError):
                raise
            raise type(error)(f"{self.op}: {error}") from error.__cause__
        if self.depth > MAX_DEPTH:
            raise ValueError(f"{self.op}: a pipeline may be at most {MAX_DEPTH} stages deep")
        if not self.follows_distribute and any(stage.distributed for stage in self.inputs.values()):
            raise ValueError(
                f"{self.op} cannot follow distribute: ranks see different rows, so the stream would depend on the "
                f"world size. Only map, take and prefetch may follow; move {self.op} before distribute."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a stage is frozen")

    def validate(self) -> None:
        """Check what involves several fields."""

    @classmethod
    def check_adaptable(cls, value: Any) -> Any:
        """Check an earlier value of the adaptable argument, as a blob gives it."""
        assert cls.adaptable
        if type(value) is not int and not (type(value) is dict and set(map(type, value.values())) == {float}):
            raise TypeError("it is neither a count nor weights")
        return cls._fields[cls.adaptable[0]].check(cls.adaptable[0], value)

    def open(self, ctx: Context, state: Snapshot) -> Cursor[Any]:
        """A cursor at `state`, or at the start if that is None."""
        raise NotImplementedError

    # What follows from the fields, without running anything.

    @property
    def inputs(self) -> Mapping[Key, Stage]:
        return {}

    @cached_property
    def cardinality(self) -> int:
        return self.measure()

    def measure(self) -> int:
        """Work out the cardinality."""
        return UNKNOWN

    @cached_property
    def depth(self) -> int:
        return 1 + max((stage.depth for stage in self.inputs.values()), default=0)

    @cached_property
    def distributed(self) -> bool:
        return any(stage.distributed for stage in self.inputs.values())

    @property
    def endless(self) -> bool:
        """Goes on for ever, as long as its filters keep letting elements through."""
        return self.cardinality == INFINITE

    @property
    def batched(self) -> bool:
        """Its elements may be batches that an operator made."""
        return any(stage.batched for stage in self.inputs.values())

    @property
    def reshuffles(self) -> bool:
        """Its order is known to differ from epoch to epoch."""
        return any(stage.reshuffles for stage in self.inputs.values())

    @property
    def varies(self) -> bool:
        """Its elements may differ from epoch to epoch."""
        return self.reshuffles or any(stage.varies for stage in self.inputs.values())

    @property
    def lineage(self) -> Lineage:
        lineages = [stage.lineage for stage in self.inputs.values()]
        shards = sorted({shard for lineage in lineages for shard in lineage.shards})
        return Lineage(max((lineage.random_maps for lineage in lineages), default=0), tuple(shards))

    def walk(self) -> Iterator[Stage]:
        """Every stage of the pipeline, sources first."""
        for stage in self.inputs.values():
            yield from stage.walk()
        yield self

    # Random access.

    @property
    def indexable(self) -> bool:
        return False

    def rows(self, ctx: Context, indices: Indices) -> Iterator[Any]:
        """The elements at `indices`, each computed when it is asked for. Only for an indexable stage."""
        raise NotImplementedError

    @property
    def gathers(self) -> bool:
        return False

    def gather(self, ctx: Context, indices: Indices) -> Any:
        """`rows`, stacked as `batch` would stack them, in one vectorised step. Only for a stage that gathers."""
        raise NotImplementedError

    # Variants that run differently but make the same snapshots.

    def tolerant(self) -> Stage | None:
        """A twin that yields a `Hole` for an element that fails, if this stage can go on exactly after one."""
        return None

    def for_rank(self, world_size: int, rank: int) -> Stage | None:
        """A twin that yields one rank's rows of each batch, if that is cheaper than cutting them out afterwards."""
        return None

    def twin(self, **changes: Any) -> Self:
        """A copy with some fields or attributes replaced, unchecked."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    # Identity.

    def fields(self, *roles: Role) -> dict[str, Any]:
        return {name: getattr(self, name) for name, role in self.roles.items() if role in roles}

    def identify(self) -> dict[str, Any]:
        """What a restore compares in place of the DATA fields: a few small, readable, plain values."""
        return {}

    def identity_of_arguments(self) -> dict[str, Any]:
        return self.fields(Role.SHAPING) | self.identify()

    @cached_property
    def fingerprints(self) -> dict[str, Fingerprint]:
        return {name: fingerprint(value) for name, value in self.fields(Role.FUNCTION).items() if value is not None}

    def portable(self) -> dict[str, Any]:
        """The fields that `wrap_dataset` stores through the codec. Raises `NotSerializableError` if it must not."""
        return self.fields(Role.SHAPING, Role.RUNNING, Role.DATA)

    def summary(self) -> list[str]:
        """How `repr` shows the DATA fields. It does no I/O."""
        return []

    def __repr__(self) -> str:
        shown = self.summary()
        for name, value in self.fields(Role.FUNCTION, Role.SHAPING, Role.RUNNING).items():
            if value is not None and value is not False and (name != "executor" or value != "thread"):
                is_function = self.roles[name] is Role.FUNCTION
                shown.append(function_name(value) if is_function else f"{name}={reprlib.repr(value)}")
        return render(self.op, shown, {key: repr(stage) for key, stage in self.inputs.items()})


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


class Unary(Stage):
    """A stage with one input."""

    input: Stage = arg(stage_of, Role.INPUT)

    @property
    def inputs(self) -> Mapping[Key, Stage]:
        return {None: self.input}

    @property
    def endless(self) -> bool:
        return self.cardinality == INFINITE or self.input.endless

    @property
    def lineage(self) -> Lineage:
        return self.input.lineage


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

    def open_input(self, key: Key, ctx: Context, state: Snapshot) -> Cursor[Any]:
        return self.datasets[key].open(ctx.into(key), state)
