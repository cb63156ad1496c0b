"""However a run ends, nothing stays behind and nothing is printed. The fixture in conftest.py checks every test too."""

import contextlib
import gc
import os
import signal
import threading
import time
import weakref

import psutil
import pytest

from ckptds import Dataset
from ckptds.parallel import processes
from tests.descriptors import descriptors
from tests.parallel.helpers import RUNNERS, eventually, gone, our_threads, output, script, workers


def test_close_leaves_no_thread_process_or_descriptor(ahead):
    def held():
        return {*our_threads(), *descriptors(), *psutil.Process().children()}

    before = held()
    with iter(ahead(Dataset.counter(), lambda x: x)) as it:
        assert [next(it) for _ in range(50)] == list(range(50))
    assert not held() - before


def test_dropped_iterators_give_their_threads_back():
    before = our_threads()
    for _ in range(50):
        assert next(iter(Dataset.counter().prefetch(2).map(lambda x: x + 1, 2).prefetch(2))) == 1
    eventually(lambda: our_threads() <= before)


def test_a_dropped_iterator_takes_its_workers_with_it(ahead):
    before = our_threads()
    assert next(iter(ahead(Dataset.counter(), lambda x: x))) == 0
    eventually(lambda: our_threads() <= before and not workers())


def test_an_iterator_that_has_raised_is_freed_without_the_cycle_collector(ahead):
    gc.disable()
    try:
        it = iter(ahead(Dataset.counter(), lambda x: 1 // int(x)))
        with contextlib.suppress(ZeroDivisionError):
            next(it)
        alive = weakref.ref(it)
        del it
        eventually(lambda: alive() is None, 5)
    finally:
        gc.enable()


def test_the_end_of_the_stream_lets_threads_go(ahead):
    before = our_threads()
    with iter(ahead(Dataset.range(20), lambda x: x)) as it:
        assert list(it) == list(range(20))
        eventually(lambda: our_threads() <= before)
        it.reset()
        assert list(it) == list(range(20))


def test_restores_do_not_pile_up_threads(ahead):
    before = len(our_threads())
    with iter(ahead(Dataset.counter(), lambda x: x)) as it:
        for _ in range(30):
            assert next(it) == 0
            it.reset()
        eventually(lambda: len(our_threads()) <= before + 2)


def test_close_from_another_thread_ends_a_blocked_next(ahead, tally, tmp_path):
    freed = tmp_path / "freed"

    def stuck(x):
        tally.add()
        eventually(freed.exists, 60)

    it = iter(ahead(Dataset.range(5), stuck))
    closer = threading.Thread(target=lambda: (eventually(tally), it.close()))
    closer.start()
    try:
        with pytest.raises(ValueError, match="closed"):
            next(it)
        closer.join(20)
        assert not closer.is_alive()
    finally:
        freed.touch()


def test_a_worker_that_is_stuck_on_abandoned_work_is_replaced(tally, monkeypatch):
    monkeypatch.setattr(processes, "UNWANTED", 0.1)

    def stuck_on_one(x):
        tally.add()
        time.sleep(600 * (x == 1))
        return x

    with iter(Dataset.range(1000).map(stuck_on_one, 1, executor="process")) as it:
        assert next(it) == 0
        eventually(lambda: tally() == 2)
        it.reset()
        it.advance(2)
        assert next(it) == 2


def test_ctrl_c_at_any_moment_loses_nothing(ahead):
    def interrupt(_, frame):
        while frame and frame.f_code.co_name != "__next__":
            frame = frame.f_back
        if frame:
            raise KeyboardInterrupt

    interruptions = 0
    previous = signal.signal(signal.SIGUSR1, interrupt)
    stop = threading.Event()

    def pester():
        while not stop.wait(0.003):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    pest = threading.Thread(target=pester)
    with iter(ahead(Dataset.counter(), lambda x: -x)) as it:
        assert next(it) == 0
        pest.start()
        try:
            while interruptions < 100:
                position = it.position
                try:
                    assert next(it) == -position
                except KeyboardInterrupt:
                    interruptions += 1
        finally:
            stop.set()
            pest.join()
            signal.signal(signal.SIGUSR1, previous)
        position = it.position
        assert [next(it) for _ in range(500)] == [-x for x in range(position, position + 500)]


def test_a_blocked_source_stops_neither_close_nor_exit(tmp_path):
    source = """
        def source():
            yield 1
            threading.Event().wait()

        closed, left = (iter(Dataset.from_generator(source).prefetch(2).map(abs, 2).prefetch(2)) for _ in range(2))
        print(next(closed), next(left))
        closed.close()
    """
    assert output(tmp_path, source) == "1 1\n"


def test_close_from_a_signal_handler_ends_a_blocked_next(tmp_path):
    source = """
        it = iter(Dataset.range(5).map(lambda x: time.sleep(600), 2, executor="process").prefetch(1))
        signal.signal(signal.SIGALRM, lambda *_: it.close())
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        try:
            next(it)
        except ValueError as error:
            print(error)
    """
    assert "closed" in output(tmp_path, source)


RUNNING = """
    import ctypes

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A test run in the background inherits SIG_IGN.

    def work(x):
        open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.busy"), "w").close()
        while x:
            ctypes.PyDLL(None).sleep(600)  # Holds the GIL, and leaves the CPU to others.
        return x

    def inner(i):
        return Dataset.counter().map(work, 2, executor="process")

    it = iter(Dataset.range(1).interleave(inner, 1, 1, 1, executor="process"))
    next(it)
    print("running")
    sys.stdin.readline()
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("ending", "last_words"),
    [("exception", "ZeroDivisionError"), (signal.SIGINT, "KeyboardInterrupt"), (signal.SIGKILL, None)],
)
def test_workers_and_their_own_workers_end_with_the_parent(ending, last_words, tmp_path):
    with script(tmp_path, RUNNING + ("    1 / 0" if ending == "exception" else "    list(it)")) as job:
        assert job.stdout.readline() == "running\n"
        eventually(lambda: len(list(tmp_path.glob("*.busy"))) == 2, 60)
        started = workers(job.pid)
        assert len(started) == 3
        print(file=job.stdin, flush=True)
        if ending != "exception":
            os.killpg(job.pid, ending)
        _, err = job.communicate(timeout=60)
    eventually(lambda: all(map(gone, started)))
    assert (err.count("Traceback"), last_words in err) == (1, True) if last_words else err == "", err


def test_a_worker_that_holds_the_gil_dies_with_a_killed_parent(tmp_path):
    source = """
        def spin(x):
            print("spinning", flush=True)
            sum(range(10**13))

        list(Dataset.range(1).map(spin, 1, executor="process"))
    """
    with script(tmp_path, source) as job:
        assert job.stdout.readline() == "spinning\n"
        [worker] = workers(job.pid)
        job.kill()
        eventually(lambda: gone(worker))


def test_sigterm_to_the_group_leaves_time_for_a_checkpoint(tmp_path):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: print("asked to stop"))
        it = iter(Dataset.counter().map(lambda x: x, 2, executor="process"))
        seen = [next(it) for _ in range(100)]
        os.killpg(0, signal.SIGTERM)
        blob = it.save_state()
        it.restore_state(blob)
        print(seen + [next(it) for _ in range(900)] == list(range(1000)))
    """
    assert output(tmp_path, source) == "asked to stop\nTrue\n"


def test_a_fork_leaves_its_parents_workers_alone(tmp_path):
    source = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        it = iter(Dataset.counter().map(lambda x: os.getpid(), 1, executor="process").prefetch(2))
        worker = next(it)
        for action in (it.close, lambda: it.advance(10) and [next(it) for _ in range(100)]):
            if not os.fork():
                try:
                    action()
                except RuntimeError as error:
                    print("forked" in str(error))
                sys.exit()
            os.wait()
        print({next(it) for _ in range(1000)} == {worker})
    """
    assert output(tmp_path, source) == "True\nTrue\n"


def test_a_surviving_fork_does_not_keep_workers_alive(tmp_path):
    source = """
        it = iter(Dataset.counter().map(lambda x: os.getpid(), 1, executor="process"))
        worker = next(it)
        if not os.fork():
            print(worker)
        sys.stdin.read()
        os._exit(0)
    """
    with script(tmp_path, source) as job:
        worker = psutil.Process(int(job.stdout.readline()))
        job.kill()
        eventually(lambda: gone(worker))


LOCK = threading.Lock()


def under_lock(x):
    with LOCK:
        return x


def test_workers_start_while_a_lock_is_held():
    with LOCK:
        assert list(Dataset.range(3).map(under_lock, 1, executor="process")) == [0, 1, 2]


def never(x):
    return False


@pytest.mark.parametrize(
    "ahead",
    [
        lambda ds: ds.shuffle(10**9).prefetch(2),
        lambda ds: ds.filter(never).prefetch(2).prefetch(2),
        lambda ds: ds.filter(never).map(abs, 2),
        lambda ds: ds.filter(never).interleave(Dataset.range, 2, 1, 2),
        lambda ds: Dataset.range(1).interleave(lambda _: ds.filter(never), 1, 1, 1),
    ],
)
def test_a_thread_that_has_nothing_to_hand_on_stops_within_an_element(ahead):
    calls, closed = [], threading.Event()

    def watched(x):
        calls.append(x)
        if x == 100:
            it.close()
            closed.wait(60)
        return x

    before = our_threads()
    it = iter(ahead(Dataset.counter().map(watched)))
    with pytest.raises(ValueError, match="closed"):
        next(it)
    closed.set()
    eventually(lambda: our_threads() <= before)
    assert len(calls) == 101


@pytest.mark.parametrize("at", [0, 30])
@pytest.mark.parametrize("ahead", [lambda ds, f: ds.map(f), RUNNERS["prefetch"], RUNNERS["map-threads"]])
def test_a_function_that_calls_its_own_iterator_gets_an_error(ahead, at):
    it = iter(ahead(Dataset.range(100), lambda x: x if x != at else it.advance(1)))
    with it, pytest.raises(RuntimeError, match="its own pipeline's function"):
        list(it)


def test_a_function_that_would_wait_for_its_own_thread_gets_an_error():
    idle, errors = threading.Event(), []

    def reads_on(x):
        if x == 1 and not errors:
            idle.wait(60)
            try:
                next(it)
            except RuntimeError as error:
                errors.append(error)
        return x

    with iter(Dataset.range(9).map(reads_on).prefetch(2)) as it:
        assert next(it) == 0
        idle.set()
        eventually(lambda: errors)
        assert "its own pipeline's function" in str(errors[0])
        assert list(it) == list(range(1, 9))


@pytest.mark.parametrize("at", [0, 3])
def test_a_fork_made_during_another_threads_next_gets_an_error_and_a_way_on(at, tmp_path):
    source = f"""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        inside, go_on, parent = threading.Event(), threading.Event(), os.getpid()

        def held(x):
            if x == {at} and os.getpid() == parent:
                inside.set()
                go_on.wait()
            return x

        ds = Dataset.range(9).map(held)
        it = iter(ds)
        threading.Thread(target=list, args=[it]).start()
        inside.wait()
        if not os.fork():
            try:
                next(it)
            except RuntimeError as error:
                again = iter(ds)
                again.restore_state(it.save_state())
                print("forked" in str(error), next(again))
            os._exit(0)
        os.wait()
        go_on.set()
    """
    assert output(tmp_path, source) == f"True {at}\n"
