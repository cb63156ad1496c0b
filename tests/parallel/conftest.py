import gc

import pytest

from tests.parallel.helpers import RUNNERS, Tally, eventually, our_threads, workers


@pytest.fixture(params=RUNNERS)
def ahead(request):
    return RUNNERS[request.param]


@pytest.fixture
def tally(tmp_path):
    return Tally(tmp_path / "tally")


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    threads, processes = our_threads(), set(workers())
    yield

    def clean():
        return our_threads() <= threads and set(workers()) <= processes

    eventually(lambda: clean() or (gc.collect() and False))
