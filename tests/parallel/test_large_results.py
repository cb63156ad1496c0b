"""Large results arrive in the worker's shared memory, and are still the user's own."""

import os
import platform
import resource
from pathlib import Path

import numpy as np
import pytest

from ckptds import Dataset
from tests.descriptors import descriptors
from tests.parallel.helpers import eventually, gone, output, script, workers

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")

WORDS = 1 << 18


def large(count, executor="process"):
    return Dataset.range(count).map(lambda i: np.full(WORDS + i % 3, i, np.int64), 1, executor=executor)


def segment_of(address):
    """The inode of the nameless file that is mapped there, or None for ordinary memory."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(each, 16) for each in line.split()[0].split("-"))
        if low <= address < high:
            return line.split()[4] if "memfd:ckptds" in line else None


def test_they_arrive_without_a_copy_in_memory_that_is_used_again():
    with iter(large(60)) as it:
        used = {segment_of(array.ctypes.data) for array in it}
    assert None not in used
    assert len(used) < 15


def test_whatever_is_kept_stays_as_it_was_and_outlives_the_workers():
    keepers = [lambda a: a, lambda a: a[5:9], memoryview, lambda a: None]
    before = descriptors()
    with iter(large(200)) as it:
        kept = [keepers[i % 4](array) for i, array in enumerate(it)]
    for i, each in enumerate(kept):
        if each is not None:
            assert (np.asarray(each) == i).all()
            each[0] = -1
    segments = {segment_of(np.asarray(each).ctypes.data) for each in kept if each is not None}
    assert len(segments & {str(inode) for _, _, inode in descriptors()}) == 150
    del kept, each
    assert not segments & {str(inode) for _, _, inode in descriptors() - before}
    mapped = [line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:ckptds" in line]
    assert segments.isdisjoint(mapped)


def test_what_the_user_writes_does_not_show_in_later_results():
    for i, array in enumerate(large(30)):
        assert (array == i).all()
        array[::7] = -1


def test_keeping_more_than_there_are_descriptors_falls_back_to_copies(tmp_path):
    source = """
        import resource
        from tests.parallel.test_large_results import large
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(all((array == i).all() for i, array in enumerate(list(large(100)))))
    """
    assert output(tmp_path, source) == "True\n"


def test_a_fork_and_its_parent_each_have_their_own(tmp_path):
    source = """
        import warnings
        from tests.parallel.test_large_results import large
        warnings.simplefilter("ignore", DeprecationWarning)
        it = iter(large(40))
        first, second = next(it), next(it)
        wait, go = os.pipe()
        if not os.fork():
            os.read(wait, 1)
            second[:] = -1
            os._exit(int(first.any()))
        del first
        for _ in it:
            pass
        os.write(go, b".")
        print(os.wait()[1], set(second.tolist()))
    """
    assert output(tmp_path, source) == "0 {1}\n"


def test_nothing_that_has_a_name_is_left_by_a_killed_parent(tmp_path):
    source = """
        from tests.parallel.test_large_results import large
        it = iter(large(100))
        kept = [next(it) for _ in range(5)]
        print("running")
        sys.stdin.readline()
    """
    with script(tmp_path, source) as job:
        assert job.stdout.readline() == "running\n"
        [worker] = workers(job.pid)
        lines = Path(f"/proc/{worker.pid}/maps").read_text().splitlines()
        shared = [line for line in lines if line.split()[1] == "rw-s"]
        assert len(shared) > 5
        assert all(line.endswith("/memfd:ckptds (deleted)") for line in shared)
        job.kill()
        eventually(lambda: gone(worker))


def test_tensors_keep_their_form_and_large_ones_are_not_copied():
    torch = pytest.importorskip("torch")

    def tensors(_):
        cube = torch.arange(24).reshape(2, 3, 4)
        for dtype in (torch.float32, torch.bfloat16, torch.bool, torch.complex64, torch.float8_e4m3fn):
            each = cube.to(dtype)
            yield from (each, each.permute(2, 0, 1), each[1, ::2], each[0, 0, 1], each[:0], each[:1, :1, 2])
        yield cube[:1].expand(5, 3, 4)
        yield torch.ones(2, requires_grad=True)
        yield torch.tensor([1j]).conj()
        yield torch.rand(8, 3, 128, 128, generator=torch.Generator().manual_seed(0)).to(
            memory_format=torch.channels_last
        )

    [back] = Dataset.range(1).map(lambda i: list(tensors(i)), 1, executor="process")
    for got, sent in zip(back, tensors(0), strict=True):
        assert (type(got), got.dtype, got.shape) == (type(sent), sent.dtype, sent.shape)
        assert (got.requires_grad, got.tolist()) == (sent.requires_grad, sent.tolist())
    assert got.stride() == sent.stride()
    assert segment_of(got.data_ptr())
    assert back[0].resize_(1000).shape == (1000,)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_worker_does_not_fault_in_new_memory_for_each_batch():
    def faults(i):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        rows = [b"x" * (600_000 + i) for _ in range(64)]  # 9,400 pages, as for a batch of images.
        del rows
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert sorted(Dataset.range(5).map(faults, 1, executor="process"))[2] < 1000
