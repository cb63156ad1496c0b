"""Every public docstring explains its arguments, and then shows an example. pytest runs the examples."""

import importlib
import inspect
import re
import textwrap

import pytest

MODULES = {
    "ckptds": None,
    "ckptds.codec": None,
    "ckptds.testing": None,
    "ckptds.testing.strategies": None,
    "ckptds.integrations.torch": "torch",
    "ckptds.integrations.huggingface": "transformers",
    "ckptds.integrations.orbax": "orbax.checkpoint",
}
MADE_BY_CKPTDS = {"Dataset", "DatasetIterator", "Pipeline", "Stats"}
"""Users never call these classes."""
CALLED_BY_A_FRAMEWORK = {"IteratorHandler", "ResumeMixin"}
"""Their methods override another library's, which documents them."""


def callables(module):
    """The name, the docstring and the arguments of each public function, class and method."""
    for name in module.__all__:
        value = getattr(module, name)
        if not callable(value):
            continue
        is_error = inspect.isclass(value) and issubclass(value, BaseException)
        yield name, value.__doc__, [] if is_error or name in MADE_BY_CKPTDS else arguments(value)
        if inspect.isclass(value) and name not in CALLED_BY_A_FRAMEWORK:
            for key in vars(value):
                member = getattr(value, key)
                if not key.startswith("_") and isinstance(member, property):
                    yield f"{name}.{key}", inspect.getdoc(member), []
                elif not key.startswith("_") and inspect.isfunction(member):
                    yield f"{name}.{key}", inspect.getdoc(member), arguments(member)


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def faults(doc, names):
    """An argument is explained by an entry under `Args:`, or by a sentence that names it in backticks."""
    if not doc:
        return ["has no docstring"]
    prose, *example = re.split(r"^ *(?:>>>|For example:)", inspect.cleandoc(doc), maxsplit=1, flags=re.MULTILINE)
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", prose, re.MULTILINE)
    heads = re.findall(r"^([\w*][\w*, ]*): \S", textwrap.dedent("".join(sections)), re.MULTILINE)
    entries = re.findall(r"\w+", " ".join(heads))
    quoted = re.findall(r"`\**(\w+)[^`]*`", prose)
    found = [f"does not explain {name}" for name in names if name not in entries + quoted]
    if not {"options", "named"} & set(names):
        found += [f"explains {name}, which it does not take" for name in entries if names and name not in names]
    is_record = "Attributes:" in prose  # The function that returns it has the example.
    return found + ["has no example"] * bool(names and not example and not is_record)


@pytest.mark.parametrize("name", MODULES)
def test_public_docstrings_explain_each_argument_and_show_an_example(name):
    if MODULES[name]:
        pytest.importorskip(MODULES[name])
    found = callables(importlib.import_module(name))
    wrong = [f"{each} {fault}" for each, doc, names in found for fault in faults(doc, names)]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("doc", "expected"),
    [
        ("The first `count`.\n\nArgs:\n    seed: Decides.\n\n>>> f(1, 2)", []),
        ("Some count.\n\nArgs:\n    seed: Decides the\n        count: yes.\n\n>>> f(1)", ["does not explain count"]),
        ("The first `count`.\n\n>>> f(1, seed=2)  # `seed`", ["does not explain seed"]),
        ("`count`, `seed`.\n\nArgs:\n    size: Old.\n\n>>> f(1, 2)", ["explains size, which it does not take"]),
        ("The first `count`, by `seed`.", ["has no example"]),
        (None, ["has no docstring"]),
    ],
)
def test_the_check_finds_each_kind_of_fault(doc, expected):
    assert faults(doc, ["count", "seed"]) == expected
