"""A drawn pipeline: code that builds it, and a model of what it yields."""

import copy
import inspect
import os
import random
import re
import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import xxhash

from ckptds.dataset import Dataset
from ckptds.testing.strategies import plan as plans
from ckptds.testing.strategies.plan import INLINE, PREFETCH, SEEDED, WORKERS, Env, Plan

_NUM = re.sub(r": Any| -> int|\n +\"\"\".*", "", inspect.getsource(plans.num))
_THREADS = rf"{PREFETCH}|{WORKERS}|\.prefetch\(\d\)|, num_parallel_calls=2"
_IMPORTS = {
    "gzip.": "import gzip",
    "random.randrange": "import random",
    "tarfile.": "import tarfile",
    "tempfile.": "import tempfile",
    "Path(": "from pathlib import Path",
    "np.": "import numpy as np",
    "pyarrow.": "import pyarrow.parquet",
    "ckptds.": "import ckptds",
    "Dataset.": "from ckptds import Dataset",
}


class Running(NamedTuple):
    """How a pipeline is run. None of it may change what the pipeline yields, or whether a state restores.

    Attributes:
        workers: The number of workers of a parallel stage, or None for no such stage.
        executor: With "process", one stage gets processes and the others threads.
        prefetch: The depth of each added prefetch, or None for none.
        where: Seeds the choice of the stages that get workers, or a prefetch after them.
    """

    workers: int | None = None
    executor: Literal["thread", "process"] = "thread"
    prefetch: int | None = None
    where: int = 0


SERIAL = Running()


class Pipeline:
    """It prints as Python that builds it."""

    def __init__(self, plan: Plan, setup: list[str], world_sizes: tuple[int, ...] = ()) -> None:
        self._plan = plan
        self._setup = setup
        self.endless = plan.endless
        self.world_sizes = world_sizes
        """The world sizes that `distribute` takes after it, if it was drawn with `distributable=True`."""

    def expected(self, count: int | None = None, *, epoch: int = 0) -> list[Any]:
        """The first `count` elements of epoch number `epoch`, by the model. Without a count it is all of them.

        For example:

            assert list(pipeline.build(folder).take(5)) == pipeline.expected(5)
        """
        if count is None and self.endless:
            raise ValueError("the pipeline has no end, so expected needs a count")
        return [copy.deepcopy(each) for each in islice(self._plan.model(Env((epoch,))), count)]

    def expression(self, running: Running = SERIAL) -> str:
        """The one expression that makes the dataset, with the workers and prefetches of `running`.

        For example:

            print(pipeline.expression(Running(workers=2)))
        """
        choose, processes = random.Random(running.where), [", executor='process'"] * (running.executor == "process")

        def fill(place: re.Match[str]) -> str:
            if place[0] == PREFETCH:
                return f".prefetch({running.prefetch})" if choose.random() < 0.3 and running.prefetch else ""
            if choose.random() < 0.8 and running.workers:
                return f", num_parallel_calls={running.workers}{processes.pop() if processes else ''}"
            return ""

        # Whatever lies downstream of a seeded map, or encloses it, comes after it in the code.
        before, *after = re.split(f"(?={SEEDED}|{INLINE})", self._plan.code + PREFETCH, maxsplit=1)
        code = re.sub(f"{PREFETCH}|{WORKERS}", fill, before) + re.sub(_THREADS, "", "".join(after))
        workers = f", num_parallel_calls={running.workers}{processes.pop()}" if processes and running.workers else ""
        return code.replace(SEEDED, workers, 1).replace(SEEDED, "").replace(INLINE, "")

    def build(
        self, folder: str | os.PathLike[str], running: Running = SERIAL, *, on_call: Callable[[], None] | None = None
    ) -> Dataset:
        """A new dataset.

        Args:
            folder: Its files are written, once, in a folder of its own under this one.
            running: The workers and prefetches to give it.
            on_call: Is called inside most of the pipeline's functions, for a test to count calls or to raise an error.

        For example:

            ds = pipeline.build(tmp_path, Running(workers=2, prefetch=1))
        """
        own = Path(folder, xxhash.xxh3_64_hexdigest(repr((self._setup, self._plan.code)).encode()))
        lines = [] if own.exists() else self._setup
        own.mkdir(parents=True, exist_ok=True)
        num = plans.num if on_call is None else _calling(on_call)
        namespace: dict[str, Any] = {"__name__": "pipeline", "folder": own, "num": num}
        code = "\n".join([*lines, f"ds = {self.expression(running)}"])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the stages before split")  # Drawn on purpose.
            exec(f"{_imports(code)}\n{code}", namespace)
        dataset: Dataset = namespace["ds"]
        return dataset

    def __repr__(self) -> str:
        code = "\n".join([*self._setup, f"ds = {self.expression()}"])
        code = f"folder = Path(tempfile.mkdtemp())\n{code}" if "folder /" in code else code
        code = f"{_NUM}{code}" if "num(" in code else code
        return f"{_imports(code)}\n{code}"


def _imports(code: str) -> str:
    return "\n".join(line for name, line in _IMPORTS.items() if name in code)


def _calling(on_call: Callable[[], None]) -> Callable[[Any], int]:
    def num(x: Any) -> int:
        on_call()
        return plans.num(x)

    return num
