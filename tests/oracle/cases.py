"""What passes from the release to the working tree: programs as text, elements as text, and states."""

import ast
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

KINDS = {
    # How many random pipelines of each kind there are at size 1.
    "names": 0,
    "integrations": 0,
    "golden": 0,
    "plain": 50,
    "workers": 12,
    "processes": 2,
    "ranks": 6,
    "parts": 6,
    "adapted": 63,
    "loader": 6,
}
HORIZON = 40
"""How many elements of a stream are followed."""
END = "the end"
IMPORTS = """\
import gzip, tarfile
from pathlib import Path
import numpy as np
import ckptds
from ckptds import Dataset
"""


@dataclass(frozen=True)
class Program:
    expression: str
    definitions: str = ""
    setup: str = ""
    """Writes the files that the expression reads, under `folder`."""

    def prepare(self, folder):
        folder.mkdir(parents=True)
        exec(IMPORTS + self.definitions + self.setup, {"folder": folder})

    def build(self, folder, suffix=""):
        """The dataset, and the functions that it holds."""
        functions = [len]
        namespace = {"__name__": "pipeline", "folder": folder, "note": lambda f: functions.append(f) or f}
        exec(IMPORTS + self.definitions, namespace)
        tree = ast.fix_missing_locations(_NoteLambdas().visit(ast.parse(self.expression + suffix, mode="eval")))
        return eval(compile(tree, "<pipeline>", "eval"), namespace), functions


class _NoteLambdas(ast.NodeTransformer):
    """Only the outermost, so that no function's code changes."""

    def visit_Lambda(self, node):
        return ast.Call(ast.Name("note", ast.Load()), [node], [])


@dataclass
class Run:
    """An unbroken run of the release, and how the working tree is to go on with it."""

    program: Program
    """What the working tree runs. It may differ from what the release ran in its workers and its world size."""
    folder: str
    stream: list[str]
    """It closes with END if the run got that far."""
    states: dict[int, bytes]
    epoch: int = 0
    standalone: dict[int, bytes] = field(default_factory=dict)
    unmerged: dict[int, list[bytes]] = field(default_factory=dict)
    """The ranks' own states, from which `states` were merged."""
    adapted_from: tuple[Program, bytes] | None = None
    """The run began by adapting this state of another program."""
    adapts_alike: bool = False
    """Adapting it today must give the same stream. That is not so where the release's answer may be wrong."""

    def __str__(self):
        before = f"# adapted from: {self.adapted_from[0].expression}\n" if self.adapted_from else ""
        return f"{self.program.setup}{before}ds = {self.program.expression}  # epoch {self.epoch}"


def shown(x):
    """Text that two elements share only if they agree in value and type."""
    if isinstance(x, np.ndarray):
        return f"array({x.tolist()!a}, {x.dtype.str}, {x.shape})"
    if isinstance(x, dict):
        return f"{type(x).__name__}({', '.join(f'{key!a}: {shown(item)}' for key, item in x.items())})"
    if isinstance(x, list | tuple):
        return f"{type(x).__name__}({', '.join(map(shown, x))})"
    return f"{type(x).__name__} {x!a}"


def stream_of(iterator, count):
    """The next `count` elements as text, the end counting as one."""
    found = [shown(x) for x in islice(iterator, count)]
    return found + [END] * (len(found) < count)


def passes_of(loader, count):
    """The elements of a loader's passes until it has finished `count` epochs, each with its epoch."""
    while loader.epoch < count:
        epoch = loader.epoch
        for x in loader:
            yield epoch, x
