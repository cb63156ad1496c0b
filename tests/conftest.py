"""Servers on loopback, each behind a `Proxy` (see tests/servers.py), and a gate for tests of long waits."""

import itertools

import pytest

from tests import servers
from tests.observing.gate import Gate

_buckets = itertools.count()


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("ckptds.storage.retrying.FIRST_WAIT", 0.001)


@pytest.fixture
def web(tmp_path, quick_retries):
    """Serves `tmp_path` at `web.url`. `web.origin` is the server behind the proxy."""
    with servers.web_server(tmp_path) as origin, servers.Proxy(origin.url) as proxy:
        proxy.origin = origin
        yield proxy


@pytest.fixture(scope="session")
def _moto():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto.server")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in servers.OFFLINE.items():
            patch.setenv(name, value)
        with servers.s3_server() as server:
            yield server


@pytest.fixture
def s3(_moto, quick_retries):
    """An empty bucket at `s3.bucket`, which `storage_options=s3.options` reaches. `put` and `delete` take a key."""
    with servers.Proxy(_moto.url) as proxy:
        proxy.bucket, proxy.options = f"s3://bucket-{next(_buckets)}", servers.s3_options(proxy.url)
        _moto.make_bucket(proxy.bucket.removeprefix("s3://"))
        proxy.put = lambda key, data: _moto.put(f"{proxy.bucket}/{key}", data)
        proxy.delete = lambda key: _moto.delete(f"{proxy.bucket}/{key}")
        yield proxy


@pytest.fixture(params=["web", "s3"])
def store(request, tmp_path):
    """Either of them. `store.upload()` makes the files of `tmp_path` appear below `store.root`."""
    proxy = request.getfixturevalue(request.param)
    proxy.root, proxy.options = getattr(proxy, "bucket", proxy.url), getattr(proxy, "options", {})

    def upload(pattern="**/*"):
        for path in tmp_path.glob(pattern) if request.param == "s3" else ():
            if path.is_file():
                proxy.put(path.relative_to(tmp_path).as_posix(), path.read_bytes())

    proxy.upload = upload
    return proxy


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """`gate.wait()` blocks until a long wait has been logged, which takes a fraction of a second here."""
    monkeypatch.setattr("ckptds.observing.ticker.PERIOD", 0.01)
    monkeypatch.setattr("ckptds.observing.waits.PATIENCE", 0.03)
    with Gate(tmp_path / "gate") as gate:
        yield gate
