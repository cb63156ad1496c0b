"""The named objects of a checkpoint: taking their states, and giving them back in a safe order."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckptds.common.extras import is_a
from ckptds.errors import CheckpointError, CheckpointWarning, MismatchError, NotSerializableError
from ckptds.state.generators import GlobalRandom
from ckptds.state.schedulers import check_epoch_ends
from ckptds.state.standins import revived
from ckptds.state.trees import Rebuilder, dismantled, is_nnx

# The first that an object has is used. A loader has the first two, and a subclass may add to its dict.
_METHOD_PAIRS = (
    ("state_dict", "load_state_dict"),
    ("save_state", "restore_state"),
    ("get_state", "set_state"),
    ("getstate", "setstate"),
)


class _Methods(NamedTuple):
    name: str
    get: Callable[[], Any]
    set: Callable[..., Any]


def _methods(value: Any) -> _Methods | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Methods("bit_generator.state", partial(_state_of_bits, bits), partial(_set_bits, bits))
    if is_nnx(value):  # `Rngs` answers to any name.
        return None
    for get, set_ in _METHOD_PAIRS:
        if callable(getattr(value, get, None)) and callable(getattr(value, set_, None)):
            return _Methods(get, getattr(value, get), getattr(value, set_))
    return None


def _state_of_bits(bits: Any) -> dict[str, Any]:
    """With the seed sequence, from which `spawn` draws."""
    found: Any = bits.seed_seq.state if type(bits.seed_seq) is np.random.SeedSequence else {}
    return {**bits.state, "seed_seq": {key: list(each) if type(each) is range else each for key, each in found.items()}}


def _set_bits(bits: Any, state: dict[str, Any]) -> None:
    bits.state = state
    if state.get("seed_seq") and type(bits.seed_seq) is np.random.SeedSequence:
        np.random.SeedSequence.__init__(bits.seed_seq, **state["seed_seq"])  # Its attributes cannot be set.


def _copies_to_its_device(value: Any) -> bool:
    return is_a(value, "torch.nn", "Module") or is_a(value, "torch.optim", "Optimizer")


def _is_data(value: Any) -> bool:
    return hasattr(value, "restore_state") or (hasattr(value, "__iter__") and not _copies_to_its_device(value))


def check_names(objects: Mapping[Any, Any]) -> None:
    for name, value in objects.items():
        if type(name) is not str:
            raise TypeError(f"the name of each object must be a string, but got {name!r}")
        if _methods(value) is None and is_a(value, "torch.utils.data", "DataLoader"):
            raise TypeError(f"{name!r} is torch's DataLoader, which has no state. Use ckptds.integrations.torch's.")
        if _methods(value) is None and not is_nnx(value) and (hasattr(value, "_stage") or hasattr(value, "__next__")):
            raise TypeError(
                f"{name!r} is a {type(value).__name__}, which has no state methods. Pass the iterator or the Loader "
                "that the loop reads, such as it = iter(dataset)."
            )


def states_of(objects: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """What a checkpoint holds for each name. Tensors are not copied."""
    entries = {}
    for name, value in objects.items():
        methods = _methods(value)
        try:
            state = methods.get() if methods else dismantled(value)
        except RecursionError:
            raise NotSerializableError(f"cannot save {name!r}: it contains itself, or is nested too deep.") from None
        entries[name] = {"type": type(value).__name__, "method": methods and methods.name, "state": state}
    return entries


def restore_objects(objects: Mapping[str, Any], entries: dict[str, Any], options: dict[str, bool]) -> dict[str, Any]:
    """Give each object its state, and return them by name, with a new value for each that cannot be changed.

    All that can be checked is checked first. Data comes next, since it may refuse its state, and the global generators
    last, since a replay of data may draw from them.
    """
    _check_same_names(objects, entries)
    found, rebuilder = dict(objects), Rebuilder()
    data: list[tuple[str, _Methods, Any]] = []
    others: list[tuple[str, _Methods, Any]] = []
    for name, value in sorted(objects.items(), key=lambda item: isinstance(item[1], GlobalRandom)):
        entry, methods = entries[name], _methods(value)
        if value is not None and entry["method"] != (methods and methods.name):
            raise MismatchError(
                f"cannot restore: {name!r} is a {type(value).__name__}, but the checkpoint has the state of a "
                f"{entry['type']}. Pass that kind of object, or None to get the state as it was saved."
            )
        if methods:
            state = revived(entry["state"], on_host=_copies_to_its_device(value))
            (data if _is_data(value) else others).append((name, methods, state))
            if is_a(value, "torch.nn", "Module") and isinstance(state, Mapping):
                rebuilder.note_module(value, state)
    for name, value in objects.items():
        if not _methods(value):
            found[name] = rebuilder.tree(name, value, entries[name]["state"])
    for text in rebuilder.warnings[:1]:
        warnings.warn(text, CheckpointWarning, stacklevel=4)
    with contextlib.ExitStack() as undo:
        for number, (name, methods, state) in enumerate(data, 1):
            accepted = _accepted(methods.set, options)
            before = []
            if others or number < len(data):
                with contextlib.suppress(CheckpointError):  # What it holds now may not be storable.
                    before.append(methods.get())
            with _naming(name):
                methods.set(state, **accepted)
            for state in before:
                undo.callback(_go_back, methods, state, accepted)
        for name, methods, state in others:
            with _naming(name):
                methods.set(state)
        undo.pop_all()
    for write in rebuilder.writes:
        write()
    check_epoch_ends(objects)
    return found


def _accepted(method: Callable[..., Any], options: dict[str, bool]) -> dict[str, bool]:
    """Another library's loader has no `adapt` or `verify`."""
    try:
        parameters = inspect.signature(method).parameters
    except ValueError:
        return {}
    forwards = method.__name__ == "restore_state" and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in options.items() if forwards or name in parameters}


def _go_back(methods: _Methods, state: Any, options: dict[str, bool]) -> None:
    with contextlib.suppress(Exception):  # The error to report is the one that stopped the restore.
        methods.set(state, **options)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This is about the object named {name!r}.")
        raise


def _check_same_names(objects: Mapping[str, Any], entries: Mapping[str, Any]) -> None:
    problems = []
    if unsaved := [name for name in objects if name not in entries]:
        problems.append(f"It has no {unsaved}: leave those out of this restore, and they start afresh.")
    if unwanted := [name for name in entries if name not in objects]:
        example = f"{{{unwanted[0]!r}: None, ...}}"
        problems.append(f"Nothing was passed for {unwanted}: pass those too, or do without one as in {example}.")
    if problems:
        raise MismatchError(f"cannot restore: the checkpoint has the names {list(entries)}. {' '.join(problems)}")
