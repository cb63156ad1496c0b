"""Errors and dead workers lose nothing."""

import logging
import os
import signal
import sys
import threading
import time
import traceback

import pytest

from ckptds import Dataset, Loader
from tests.parallel.helpers import RUNNERS, workers

PROCESSES = pytest.mark.parametrize("ahead", [name for name in RUNNERS if "processes" in name])


class Awkward(Exception):
    """Unpickling calls `__init__` with the wrong arguments, and one attribute cannot be pickled."""

    def __init__(self, row, reason):
        super().__init__(f"row {row}: {reason}")
        self.row = row
        self.lock = threading.Lock()


def failing_at(bad, error):
    def function(x):
        if x == bad:
            raise error()
        return x

    return function


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(ValueError, ValueError), (StopIteration, RuntimeError), (SystemExit, SystemExit)],
)
def test_an_error_arrives_at_its_position_and_can_be_stepped_over(ahead, raised, seen):
    with iter(ahead(Dataset.range(400), failing_at(305, raised))) as it:
        assert [next(it) for _ in range(305)] == list(range(305))
        for _ in range(2):
            with pytest.raises(seen):
                next(it)
        assert it.advance(1) == 1
        assert list(it) == list(range(306, 400))


def test_advance_steps_over_a_failure_that_is_already_queued(ahead):
    source = Dataset.range(400).map(failing_at(305, KeyError))
    with iter(ahead(source, failing_at(302, IndexError))) as it:
        assert [next(it) for _ in range(301)] == list(range(301))
        time.sleep(0.05)
        assert it.advance(2) == 2
        assert next(it) == 303
        assert it.advance(3) == 3
        assert list(it) == list(range(307, 400))


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_random_access_yields_every_row_before_an_error_in_the_input(executor):
    order = list(Dataset.range(300).shuffle())
    ds = Dataset.range(300).map(failing_at(order[200], KeyError)).map(lambda x: x, 2, executor=executor).shuffle()
    with iter(ds) as it:
        assert [next(it) for _ in range(200)] == order[:200]
        with pytest.raises(KeyError):
            next(it)


@PROCESSES
def test_an_awkward_exception_keeps_its_type_text_and_traceback(ahead):
    with pytest.raises(Awkward) as caught:
        list(RUNNERS[ahead](Dataset.range(3), failing_at(0, lambda: Awkward(7, "bad"))))
    assert (str(caught.value), caught.value.row) == ("row 7: bad", 7)
    assert "raise error()" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("error", [StopIteration, lambda: Awkward(5, "bad")])
def test_ignore_errors_drops_only_the_element_that_failed(error):
    ds = Dataset.range(9).map(failing_at(5, error), 2, executor="process").ignore_errors()
    assert list(ds) == [0, 1, 2, 3, 4, 6, 7, 8]


def test_a_workers_log_lines_reach_the_parents_handlers(caplog):
    def make(_):
        return Dataset.range(3).map(failing_at(1, KeyError)).ignore_errors(log_warning=True)

    assert list(Dataset.range(1).interleave(make, 1, executor="process")) == [0, 2]
    assert "dropped an element" in caplog.text


@PROCESSES
def test_killed_workers_are_replaced_with_a_log_line(ahead, caplog):
    seen = []
    with caplog.at_level(logging.WARNING, "ckptds"), iter(RUNNERS[ahead](Dataset.range(4000), lambda x: -x)) as it:
        for x in it:
            seen.append(-x)
            if len(seen) in (10, 1500):
                for worker in workers():
                    worker.kill()
    assert seen == list(range(4000))
    assert "SIGKILL" in caplog.text


@pytest.mark.thorough
@PROCESSES
def test_an_element_that_always_kills_its_worker_is_blamed_alone(ahead):
    def fatal(x):
        return os.kill(os.getpid(), signal.SIGKILL) if x == 333 else x

    with iter(RUNNERS[ahead](Dataset.range(400), fatal)) as it:
        assert [next(it) for _ in range(333)] == list(range(333))
        with pytest.raises(RuntimeError, match=r"(?s)fatal.*333.*SIGKILL") as caught:
            next(it)
        assert "position 333" in "".join(traceback.format_exception_only(caught.value))
        assert it.advance(1) == 1
        assert list(it) == list(range(334, 400))


@pytest.mark.thorough
def test_a_loader_steps_over_a_fatal_element_as_the_error_says():
    ds = Dataset.range(9).map(lambda x: os._exit(3) if x == 5 else x, 1, executor="process").batch(2)
    with Loader(ds) as loader:
        seen = []
        with pytest.raises(RuntimeError, match=r"advance\(1\) on the iterator or the loader"):
            seen.extend(batch.tolist() for batch in loader)
        loader.advance(1)
        assert seen + [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [6, 7], [8]]


def test_ignore_errors_hides_neither_a_death_nor_a_result_that_cannot_travel():
    for function, message in [(lambda x: os._exit(3), "status 3"), (lambda x: threading.Lock(), "its result")]:
        with pytest.raises(RuntimeError, match=message):
            list(Dataset.range(1).map(function, 1, executor="process").ignore_errors())


@PROCESSES
def test_a_result_that_cannot_travel_fails_at_its_position(ahead):
    with iter(RUNNERS[ahead](Dataset.range(400), lambda x: threading.Lock() if x == 333 else x)) as it:
        assert [next(it) for _ in range(333)] == list(range(333))
        with pytest.raises(RuntimeError, match=r"cannot send its result.*executor='thread'"):
            next(it)


@PROCESSES
def test_a_function_that_cannot_be_sent_gets_advice(ahead):
    lock = threading.Lock()
    with pytest.raises(RuntimeError, match=r"cannot send its function.*lock.*inside the function"):
        list(RUNNERS[ahead](Dataset.range(3), lambda x: lock.locked()))


def test_a_function_from_a_module_that_workers_cannot_import_gets_advice(monkeypatch):
    module = type(sys)("only_in_the_parent")
    exec("def function(x): return x", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(RuntimeError, match=r"cannot send its function.*only_in_the_parent.*workers can import"):
        list(Dataset.range(3).map(module.function, 1, executor="process"))


def test_workers_that_cannot_start_end_in_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(RuntimeError, match="cannot start a worker"):
        list(Dataset.range(3).map(abs, 1, executor="process"))
