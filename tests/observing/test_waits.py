"""A `next` that is stuck says where. Each test stays stuck until that has been logged."""

import os
import time

import pytest

import ckptds
from ckptds import Dataset
from tests.helpers import read, run_python
from tests.terminals import AT_ONCE, shown


def stuck_at_seven(gate):
    def stuck(x):
        if 7 in (x if isinstance(x, list) else [x]):
            gate.wait()
        return x

    return stuck


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda f: Dataset.range(9).map(f).batch(2), f"on the element 7 ({__file__}, line "),
        (lambda f: Dataset.range(9).map(f).shuffle().batch(2), "on the element 7"),
        (lambda f: Dataset.range(9).map(f).prefetch(2), "on the element 7"),
        (lambda f: Dataset.range(9).filter(f), "on the element 7"),
        (lambda f: Dataset.range(9).map(f, batch_size=3), "on one of the elements [6, 7, 8]"),
        (lambda f: Dataset.range(7, 8).map(f, 2), "on the element 7"),
        (lambda f: Dataset.range(2).interleave(lambda _: Dataset.range(9).map(f), 2, 1, 2), "on the element 7"),
    ],
)
def test_a_stuck_function_is_named_with_its_element(gate, build, words):
    assert read(build(stuck_at_seven(gate))) == read(build(stuck_at_seven(gate)))
    assert gate.message.startswith("next() has waited ") and f"stuck) {words}" in gate.message


def test_the_position_and_the_stages_that_wait_are_named(gate):
    read(Dataset.range(9).map(stuck_at_seven(gate)).batch(2).take(9))
    assert "seconds at position 3, for map(" in gate.message and gate.message.endswith("on behalf of batch, take")


def test_a_stuck_item_of_a_sequence_is_named(gate):
    class Items:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return stuck_at_seven(gate)(index)

    assert sorted(Dataset.from_sequence(Items()).shuffle()) == list(range(9))
    assert "from_sequence on item 7" in gate.message


@pytest.mark.parametrize("inner", [False, True])
def test_a_stuck_worker_process_is_named(gate, inner):
    path = gate.path

    def stuck(x):
        while not path.exists():
            time.sleep(0.01)
        return x

    if inner:
        ds = Dataset.range(1).interleave(lambda _: Dataset.range(7, 8).map(stuck), 1, 1, 1, executor="process")
    else:
        ds = Dataset.range(7, 8).map(stuck, 1, executor="process")
    gate.words = "stuck) in a worker process" if inner else "stuck) in a worker, on the element 7"
    assert read(ds) == [7]


@pytest.mark.parametrize("index", [False, True])
def test_a_stuck_file_is_named(gate, tmp_path, monkeypatch, index):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"{name}\n")
    ds = ckptds.read_lines(str(tmp_path / "*.txt"), **{"index": tmp_path / "index"} if index else {})
    it, real = iter(ds.shuffle() if index else ds), os.open
    first = next(it)
    other = str(tmp_path / ("b.txt" if first == "a" else "a.txt"))

    def slow_open(path, *arguments, **named):
        if path == other:
            gate.wait()
        return real(path, *arguments, **named)

    monkeypatch.setattr(os, "open", slow_open)
    assert {first, next(it)} == {"a", "b"}
    assert f"read_lines reading {other}" in gate.message


@pytest.mark.parametrize("names", ["a", "bac"])
def test_a_stuck_download_is_named_without_its_signature(gate, tmp_path, web, names):
    for name in names:
        (tmp_path / f"{name}.txt").write_text(f"{name}\n")
    ds = ckptds.read_lines([f"{web.url}/{name}.txt?sig=secret" for name in names])
    gate.words = f"read_lines reading {web.url}/a.txt"
    # Not a `rule`, which runs under the proxy's lock and so would hold up the other files too.
    web.next_fault = lambda request: gate.wait() if "a.txt" in request.path else None
    assert list(ds) == list(names)
    assert gate.message and "secret" not in "".join(gate.messages)


def test_a_program_that_is_slow_between_calls_is_not_reported(gate):
    it = iter(Dataset.range(3).prefetch(1))
    next(it)
    time.sleep(0.2)
    assert not any("position 1" in message for message in gate.messages)


def test_watching_leaves_no_thread_and_goes_on_after_a_fork():
    code = """
        import _thread, logging, os, sys, time
        from ckptds import Dataset
        from ckptds.observing import ticker, waits
        ticker.PERIOD, waits.PATIENCE, seen = 0.01, 0.02, []
        logging.getLogger("ckptds").addFilter(seen.append)

        def until_logged(x):
            while x and not seen:
                time.sleep(0.01)

        it = iter(Dataset.range(2).map(until_logged))
        next(it)
        if not (child := os.fork()):
            list(Dataset.range(2).map(until_logged))
            os._exit(0)
        list(it)
        assert os.waitpid(child, 0)[1] == 0
        while len(sys._current_frames()) > 1:
            time.sleep(0.01)
    """
    run_python(code)


def test_saving_filling_a_cache_and_restoring_show_progress_on_a_terminal_alone(tmp_path):
    code = f"""
        import os, time
        import ckptds.observing.ticker
        from ckptds import Dataset
        ckptds.observing.ticker.PERIOD = 0.01
        os.chdir(__import__("tempfile").mkdtemp(dir={str(tmp_path)!r}))

        def nap(x):
            time.sleep(0.02)
            return x

        ds = Dataset.range(5).map(nap)
        ds.save("saved")
        assert list(ds.cache("cached")) == list(ds.cache()) == list(Dataset.load("saved"))
        it = iter(Dataset.range(99).map(nap).filter(bool).shuffle(20))
        next(it)
        it.restore_state(it.save_state())
    """
    text = shown(code, prelude=AT_ONCE)
    for line in ["saving: ", "filling cached: ", "filling a cache: ", "restoring [", "map(nap) on the element"]:
        assert line in text
    assert text.count("1/5") >= 3 and "\n" not in text
    assert shown(code, terminal=False) == ""


def test_a_cache_that_fills_behind_a_slow_training_loop_is_quiet():
    code = """
        import time
        from ckptds import Dataset
        for _ in Dataset.range(5).cache():
            time.sleep(0.05)
    """
    assert shown(code, prelude=AT_ONCE.replace("= 0", "= 0.1")) == ""
