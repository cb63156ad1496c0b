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
    fetch = Local.fetch

    def counting(self, offset, count):
        sizes.append(count)
        return fetch(self, offset, count)

    monkeypatch.setattr(Local, "fetch", counting)
    return sizes
