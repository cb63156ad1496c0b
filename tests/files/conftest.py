import pytest

from ckptds.files.storage import Local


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
    fetch, read_into = Local.fetch, Local.read_into

    def counting(self, offset, count):
        sizes.append(count)
        return fetch(self, offset, count)

    def counting_into(self, offset, buffer):
        sizes.append(count := read_into(self, offset, buffer))
        return count

    monkeypatch.setattr(Local, "fetch", counting)
    monkeypatch.setattr(Local, "read_into", counting_into)
    return sizes
