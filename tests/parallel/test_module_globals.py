"""A worker's function sees what the parent's function sees."""

import textwrap
import warnings

import numpy as np
import pytest

from ckptds import CheckpointWarning, Dataset, Loader
from ckptds.parallel import channel
from tests.parallel.helpers import output

PREP = """
    import dataclasses, functools, os, sqlite3, threading, types
    import numpy as np
    import folder.other

    @dataclasses.dataclass
    class Config:
        max_len: int = 10

    class Defaults:
        shift = 0

    cfg, by_default = Config(), Config()
    options, scale, args = {"pad": 0}, 1, None
    locked = types.SimpleNamespace(lock=threading.Lock(), width=1)

    def decorated(function):
        def wrapper(x):
            return function(x)
        return wrapper

    @decorated
    def helper(x):
        return options["pad"], folder.other.level

    @functools.cache
    def scaled(x):
        return scale

    def swapped():
        return "old"

    def see(x, given=by_default):
        with locked.lock:
            return cfg.max_len, helper(x), scaled(x), args, Defaults.shift, locked.width, given.max_len, swapped()

    class Rows:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return cfg.max_len

    connection, ready, handles, state = None, False, {}, {"db": None}
    generator = np.random.default_rng()

    def lazy(x):
        global connection, ready
        if not ready:
            connection, ready = sqlite3.connect(":memory:"), True
        if state["db"] is None:
            state["db"] = sqlite3.connect(":memory:")
        name = "db" + str(x)
        if name not in handles:
            handles[name] = sqlite3.connect(":memory:")
        return [each.execute("select 7").fetchone()[0] for each in (connection, state["db"], handles[name])]

    def draw(x):
        return generator.random()

    database = None

    def connect():
        globals().update(database=sqlite3.connect(":memory:"))

    def query(x):
        return 0 if database is None else database.execute("select 7").fetchone()[0]
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "prep.py").write_text(textwrap.dedent(PREP))
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "other.py").write_text("level = 0\n")
    return tmp_path


def test_what_start_up_has_set_reaches_workers(folder):
    source = """
        import argparse, prep
        from folder import other
        prep.cfg.max_len, prep.options["pad"], prep.scale, prep.Defaults.shift, prep.locked.width = 3, 4, 5, 6, 7
        prep.args, prep.by_default.max_len, prep.swapped, other.level = argparse.Namespace(a=8), 9, lambda: "new", 2
        one = Dataset.range(1)
        print(*one.map(prep.see))
        print(*one.map(prep.see, 1, executor="process"))
        print(*one.map(lambda x: prep.cfg.max_len, 1, executor="process"))
        print(*one.interleave(lambda _: Dataset.from_sequence(prep.Rows()), 1, 1, 1, executor="process"))
    """
    assert output(folder, source) == "(3, (4, 2), 5, Namespace(a=8), 6, 7, 9, 'new')\n" * 2 + "3\n3\n"


def test_what_a_function_sets_up_for_itself_is_left_to_each_worker(folder):
    source = """
        import prep
        prep.lazy(0)
        [(found, drawn)] = Dataset.range(1).map(lambda x: (prep.lazy(x), prep.draw(x)), 1, executor="process")
        print(found, drawn != prep.draw(0))
    """
    assert output(folder, source) == "[7, 7, 7] True\n"


def test_a_setting_that_cannot_be_sent_is_named_and_init_sets_it(folder):
    source = """
        import sqlite3, ckptds, prep
        prep.database = sqlite3.connect(":memory:")
        try:
            list(Dataset.range(1).map(prep.query, 1, executor="process").ignore_errors())
        except ckptds.WorkerError as error:
            print(error)
        print(list(Dataset.range(1).map(prep.query, 1, executor="process", init=prep.connect)))
    """
    said = output(folder, source)
    assert "prep.database was set to a Connection" in said
    assert "init=" in said
    assert said.endswith("\n[7]\n")


SIZE = 1


def size(_):
    return SIZE


def test_a_change_between_epochs_reaches_workers_that_are_running(monkeypatch):
    captured = [1]
    with Loader(Dataset.range(2).map(lambda x: (size(x), captured[0]), 1, executor="process")) as loader:
        assert list(loader) == [(1, 1)] * 2
        monkeypatch.setitem(globals(), "SIZE", 2)
        captured[0] = 3
        assert list(loader) == [(2, 3)] * 2
        monkeypatch.undo()
        assert list(loader) == [(1, 3)] * 2


def test_cached_functions_of_the_main_script_run(tmp_path):
    source = """
        import functools

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        class Sizes:
            @functools.cached_property
            def far(self):
                return fibonacci(80)

            @functools.lru_cache(maxsize=2)
            def near(self, n):
                return self.far + n

        print(*Dataset.from_sequence([80]).map(fibonacci, 1, executor="process"))
        print(*Dataset.from_sequence([1]).map(lambda n: Sizes().near(n), 1, executor="process"))
    """
    assert output(tmp_path, source) == "23416728348467685\n23416728348467686\n"


def test_a_workers_checkpoint_warning_is_the_parents():
    def warn(x):
        warnings.warn("look here", CheckpointWarning, stacklevel=1)

    with pytest.warns(CheckpointWarning, match="look here"):
        list(Dataset.range(1).map(warn, 1, executor="process"))


@pytest.fixture
def sent(monkeypatch):
    sizes, send = [], channel.Channel.send
    monkeypatch.setattr(channel.Channel, "send", lambda self, packet: (sizes.append(packet.size), send(self, packet)))
    return sizes


def in_parts(array):
    def part(i):
        return Dataset.from_tensor_slices(array[i::4]).take(2).batch(2)

    [batch] = Dataset.partitioned(part, 4, num_parallel_calls=1, executor="process")
    return batch


ROWS = np.arange(1 << 20).reshape(-1, 16)
FIRST = [0, 4, 1, 5, 2, 6, 3, 7]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_workers_map_a_mapped_file_themselves(mode, sent, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    array = np.load(tmp_path / "rows.npy", mmap_mode=mode)
    assert np.array_equal(in_parts(array[::-1, 3:]), ROWS[::-1, 3:][FIRST])
    assert sum(sent) < 50_000


@pytest.mark.parametrize("change", ["replaced", "written in memory alone"])
def test_a_map_that_is_not_what_the_file_holds_is_copied(change, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    array = np.load(tmp_path / "rows.npy", mmap_mode="r" if change == "replaced" else "c")
    expected = ROWS.copy()
    if change == "replaced":
        np.save(tmp_path / "new.npy", -ROWS)
        (tmp_path / "new.npy").replace(tmp_path / "rows.npy")
    else:
        array[1] = expected[1] = -1
    assert np.array_equal(in_parts(array), expected[FIRST])
