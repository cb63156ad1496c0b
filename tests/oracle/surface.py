"""The public names, arguments, commands, flags and extras of whichever ckptds is imported."""

import contextlib
import importlib
import importlib.util
import inspect
import io
import re
import runpy
import sys
import tomllib
from inspect import Parameter
from pathlib import Path
from unittest import mock

MODULES = ["ckptds", "ckptds.codec", "ckptds.testing", "ckptds.testing.strategies"]
INTEGRATIONS = ["torch", "lightning", "orbax"]
MADE_BY_CKPTDS = {"Dataset", "DatasetIterator", "Pipeline"}
"""Users never call these classes, so their constructors are private."""
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def of(kind):
    """Each name with its parameters, or with None if it takes none that we know."""
    if kind == "integrations":
        modules = [f"ckptds.integrations.{name}" for name in INTEGRATIONS if importlib.util.find_spec(name)]
        return dict(each for module in modules for each in _module(module))
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    extras = [f"ckptds[{name}]" for name in project["optional-dependencies"]]
    return dict(each for module in MODULES for each in _module(module)) | dict.fromkeys([*extras, *_command()])


def _module(name):
    module = importlib.import_module(name)
    for key in module.__all__:
        value = getattr(module, key)
        yield f"{name}.{key}", None if key in MADE_BY_CKPTDS else _parameters(value)
        if inspect.isclass(value):
            yield from _members(f"{name}.{key}", value)


def _is_ours(value):
    return (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__.startswith("ckptds")


def _members(name, cls):
    for base in cls.__mro__[1:]:
        if not base.__name__.startswith("_"):
            yield f"{name}, a subclass of {base.__name__}", None
    for key in {key for base in cls.__mro__ if _is_ours(base) for key in vars(base)}:
        member = getattr(cls, key, None)
        if not key.startswith("_"):
            yield f"{name}.{key}", _parameters(member)
        elif key.endswith("__") and _is_ours(member):
            yield f"{name}.{key}", None


def _parameters(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [(each.name, each.kind, _default(each)) for each in parameters]


def _default(parameter):
    return None if parameter.default is Parameter.empty else re.sub(r" at 0x\w+", "", repr(parameter.default))


def _command(*words):
    """The command, and its subcommands and flags, as its help shows them."""
    text = io.StringIO()
    arguments = mock.patch.object(sys, "argv", ["ckptds", *words, "--help"])
    with arguments, contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        runpy.run_module("ckptds", run_name="__main__")
    yield (command := " ".join(["ckptds", *words]))
    yield from (f"{command} {flag}" for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.getvalue()))
    if not words:
        for subcommand in re.search(r"\{(.*?)\}", text.getvalue())[1].split(","):
            yield from _command(subcommand)


def losses(then, now):
    """What a program written against `then` would miss in `now`."""
    for name, parameters in then.items():
        if name not in now:
            yield f"{name} is gone"
        elif parameters is not None:
            yield from (f"{name}: {text}" for text in _lost_arguments(parameters, now[name] or []))


def _lost_arguments(then, now):
    today = {name: (index, kind, default) for index, (name, kind, default) in enumerate(now)}
    for index, (name, kind, default) in enumerate(then):
        if kind in STARRED:
            if kind not in [each[1] for each in now]:
                yield f"*{name} is gone"
        elif name not in today:
            yield f"{name} is gone"
        elif kind in POSITIONAL and (today[name][0] != index or today[name][1] not in POSITIONAL):
            yield f"{name} is no longer argument {index}"
        elif kind != Parameter.POSITIONAL_ONLY and today[name][1] == Parameter.POSITIONAL_ONLY:
            yield f"{name} can no longer be given by name"
        elif default is not None and today[name][2] != default:
            yield f"the default of {name} was {default}, and is now {today[name][2]}"
    for name, kind, default in now:
        if default is None and kind not in STARRED and name not in [each[0] for each in then]:
            yield f"{name} is new, and has no default"
