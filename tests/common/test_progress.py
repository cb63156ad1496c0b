from tests.terminals import shown

WORK = """
    import multiprocessing, sys, threading
    from ckptds.common.progress import Progress
    with Progress("reading a\\x1b[2Jb", 4, "files") as progress:
        assert list(progress.over("abcd")) == list("abcd")
    assert threading.active_count() == 1
    multiprocessing.set_start_method("spawn")
"""


def test_a_terminal_shows_one_line_that_is_wiped_and_nothing_is_left_behind():
    text = shown(WORK)
    assert "ckptds: reading a\\x1b[2Jb" in text and "1/4" in text and "\x1b" not in text
    assert "\n" not in text and not text.split("\r")[-2].strip()


def test_short_work_pipes_and_other_ranks_are_quiet():
    unloaded = WORK + "    assert 'tqdm' not in sys.modules"
    assert shown(unloaded, prelude="") == shown(unloaded, terminal=False) == shown(unloaded, RANK="1") == ""


def test_worker_processes_are_quiet():
    code = """
        from ckptds import Dataset
        from ckptds.common import progress
        assert progress.is_watched()
        assert list(Dataset.range(1).map(lambda _: progress.is_watched(), 1, executor="process")) == [False]
    """
    assert shown(code) == ""
