import errno
import fcntl
import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ckptds.storage.atomic import AtomicFile


def start(code, *arguments):
    command = [sys.executable, "-c", f"import os, sys\nfrom ckptds.storage.atomic import AtomicFile\n{code}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([*command, *map(str, arguments)], cwd=Path(__file__).parents[2], text=True, **pipes)


WAITING_WRITER = """
with AtomicFile(sys.argv[1]) as file:
    file.write(b"child" * 100_000)
    print("written", flush=True)
    input()
"""


def write(path, data):
    with AtomicFile(path) as file:
        file.write(data)


def test_the_file_changes_only_on_commit(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    parts = [b"a", b"b" * 10**6, bytearray(b"c"), memoryview(b"d" * 200_000), b"e" * 200_000, b"f"]
    file = AtomicFile(path)
    for part in parts:
        file.write(part)
    assert path.read_bytes() == b"old"
    file.commit()
    file.discard()
    assert path.read_bytes() == b"".join(parts)
    assert os.listdir(tmp_path) == ["a"]


def test_an_error_a_discard_and_a_dropped_writer_leave_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), AtomicFile(tmp_path / "a"):
        raise KeyboardInterrupt
    with AtomicFile(tmp_path / "a") as file:
        file.discard()
    with pytest.raises(ValueError, match="discarded"):
        file.commit()
    AtomicFile(tmp_path / "a").write(b"x")
    assert os.listdir(tmp_path) == []


def test_data_is_synced_before_the_rename_and_folders_after(tmp_path, monkeypatch):
    path = tmp_path / "new" / "a"
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor), path.exists())))
    write(path, b"abc")
    assert [(status.st_ino, renamed) for status, renamed in synced] == [
        (tmp_path.stat().st_ino, False),
        (path.stat().st_ino, False),
        (path.parent.stat().st_ino, True),
    ]
    assert synced[1][0].st_size == 3


def test_a_live_writer_is_left_alone_and_the_last_commit_wins(tmp_path):
    path = tmp_path / "a"
    here = AtomicFile(path)
    here.write(b"held")
    with start(WAITING_WRITER, path) as child:
        child.stdout.readline()
        write(path, b"parent")
        assert path.read_bytes() == b"parent"
        child.communicate("\n")
    assert (child.returncode, path.read_bytes()) == (0, b"child" * 100_000)
    here.commit()
    assert path.read_bytes() == b"held"


def test_the_next_writer_clears_what_a_killed_one_left_and_nothing_else(tmp_path):
    (tmp_path / ".mine.tmp").touch()
    with start(WAITING_WRITER, tmp_path / "a") as child:
        child.stdout.readline()
        child.kill()
    assert len(os.listdir(tmp_path)) == 2
    write(tmp_path / "b", b"")
    assert sorted(os.listdir(tmp_path)) == [".mine.tmp", "b"]


def test_a_writer_whose_file_is_cleared_before_it_is_locked_makes_another(tmp_path, monkeypatch):
    flock = fcntl.flock

    def lose_the_race(descriptor, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        next(tmp_path.iterdir()).unlink()
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", lose_the_race)
    write(tmp_path / "a", b"whole")
    assert (tmp_path / "a").read_bytes() == b"whole"


def test_with_locks_that_do_not_reach_others_a_live_writer_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    with AtomicFile(tmp_path / "here"), start(WAITING_WRITER, tmp_path / "a") as child:
        child.stdout.readline()
        write(tmp_path / "b", b"")
        child.communicate("\n")
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "here"]


def test_what_another_machine_left_is_cleared_only_after_a_week(tmp_path):
    with start("os.uname = lambda: os.uname_result(['elsewhere'] * 5)" + WAITING_WRITER, tmp_path / "a") as child:
        child.stdout.readline()
        child.kill()
    (tmp_path / ".ckptds-0123456789abcdef.tmp").touch()  # As 0.1.0 names them.
    leftovers = list(tmp_path.iterdir())
    for days, left in [(6, 3), (8, 1)]:
        for path in leftovers:
            os.utime(path, (time.time() - days * 86_400,) * 2)
        write(tmp_path / "b", b"")
        assert len(os.listdir(tmp_path)) == left


def test_a_file_system_without_rename_says_to_use_a_url(tmp_path, monkeypatch):
    def unsupported(source, target):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", unsupported)
    with pytest.raises(OSError, match=r"cannot rename.*s3://"):
        write(tmp_path / "a", b"data")
    assert os.listdir(tmp_path) == []


def test_without_locks_writers_still_work_and_spare_each_other(tmp_path, monkeypatch):
    def unsupported(descriptor, operation):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with AtomicFile(tmp_path / "a"):
        write(tmp_path / "b", b"")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_a_forked_child_that_exits_does_not_touch_its_parents_file(tmp_path):
    code = """
file = AtomicFile(sys.argv[1])
file.write(b"once")
if os.fork() == 0:
    file.discard()
    sys.exit()
os.wait()
file.commit()
"""
    with start(code, tmp_path / "a") as child:
        assert child.wait() == 0
    assert (tmp_path / "a").read_bytes() == b"once"


def test_a_writer_that_failed_to_write_cannot_commit(tmp_path):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
file = AtomicFile(sys.argv[1])
for step in (lambda: file.write(bytes(10**6)), file.commit):
    try:
        step()
    except Exception as error:
        print(type(error).__name__, sys.argv[1] in str(error))
"""
    with start(code, tmp_path / "a") as child:
        assert child.stdout.read().splitlines() == ["OSError True", "ValueError True"]
    assert os.listdir(tmp_path) == []


def test_the_file_is_made_as_open_would_make_it(tmp_path):
    longest = tmp_path / ("n" * 255)
    (tmp_path / "link").symlink_to(longest)
    (tmp_path / "plain").touch()
    write(tmp_path / "link", b"a")
    assert (tmp_path / "link").is_symlink()
    assert longest.read_bytes() == b"a"
    assert stat.S_IMODE(longest.stat().st_mode) == stat.S_IMODE((tmp_path / "plain").stat().st_mode)
    with pytest.raises(IsADirectoryError):
        AtomicFile(tmp_path)
