import os

import pytest

from ckptds.storage.stored import Local


@pytest.fixture
def write(tmp_path):
    """Puts bytes or text in a file, and returns its path."""

    def write(data, name="data"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a local file."""
    sizes = []
    pread, read_into = os.pread, Local.read_into

    def counting(descriptor, count, offset):
        sizes.append(count)
        return pread(descriptor, count, offset)

    def counting_into(self, offset, buffer):
        sizes.append(count := read_into(self, offset, buffer))
        return count

    monkeypatch.setattr(os, "pread", counting)
    monkeypatch.setattr(Local, "read_into", counting_into)
    return sizes
