"""Reading from a real web server on loopback."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import ckptds
from ckptds import Dataset
from tests.files.formats import COMPRESSED, PARQUET, STREAMS, UNCOMPRESSED, noise, plain, restored, state_at, suffix_of


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted or not self.server.ranges:
            return super().do_GET()
        whole = Path(self.translate_path(self.path)).read_bytes()
        start = int(wanted[1])
        body = whole[start : int(wanted[2]) + 1]
        fault = self.server.faults.pop() if self.server.faults else None
        if fault == "busy":
            return self.send_error(503)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(whole)}")
        if fault != "drop without a length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.server.sent += len(body)
        self.wfile.write(body[: len(body) // 2] if fault else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path), False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.url, server.ranges, server.faults, server.sent = f"http://127.0.0.1:{server.server_port}", True, [], 0
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("form", [*UNCOMPRESSED, *COMPRESSED[:2]], ids=suffix_of)
def test_a_state_moves_between_local_and_remote_copies(form, server, tmp_path):
    pattern, elements = form.shards(tmp_path)
    local, remote = form.read(pattern), form.read(f"{server.url}/*{form.suffix}")
    assert state_at(remote, 6) == state_at(local, 6)
    assert plain(restored(remote, state_at(local, 6))) == plain(elements[6:])


@pytest.mark.parametrize("fault", ["drop", "drop without a length", "busy"])
@pytest.mark.parametrize("form", [*UNCOMPRESSED, *COMPRESSED[:2]], ids=suffix_of)
def test_a_failed_request_raises_and_the_next_call_goes_on_exactly(form, fault, server, tmp_path):
    if form is PARQUET:
        form = form._replace(encode=lambda rows: PARQUET.encode(rows, 50))
    elements = form.write(tmp_path / f"a{form.suffix}", range(800), noise)
    iterator = iter(form.read(f"{server.url}/a{form.suffix}").ignore_errors())
    found = [next(iterator)]
    server.faults.append(fault)
    with pytest.raises(OSError, match=rf"cannot read {server.url}/a{form.suffix}"):
        while True:
            found.append(next(iterator))
    assert iterator.position == len(found) < len(elements)
    assert plain([*found, *iterator]) == plain(elements)


def test_a_restore_fetches_a_small_part_of_a_large_file(server, tmp_path):
    lines = STREAMS[0].write(tmp_path / "a.txt", range(5000), noise)
    state = state_at(ckptds.read_lines(tmp_path / "a.txt"), 4900)
    assert next(restored(ckptds.read_lines(f"{server.url}/a.txt"), state)) == lines[4900]
    assert server.sent < 500_000


def test_a_server_that_ignores_ranges_gives_the_same_lines(server, tmp_path):
    lines = STREAMS[0].write(tmp_path / "a.txt", range(200), noise)
    server.ranges = False
    dataset = ckptds.read_lines(f"{server.url}/a.txt")
    assert list(restored(dataset, state_at(dataset, 150))) == lines[150:]


def test_a_large_file_needs_a_server_that_honours_ranges(server, write, monkeypatch):
    monkeypatch.setattr("ckptds.files.storage.MOST_WITHOUT_RANGES", 3)
    dataset = ckptds.read_lines(f"{server.url}/{write('a line').name}")
    assert list(dataset) == ["a line"]
    server.ranges = False
    with pytest.raises(OSError, match="range requests"):
        list(dataset)


def test_a_signed_address_has_the_name_of_its_file_and_is_not_shown(server, write):
    state = state_at(ckptds.read_jsonl(write("1\n2\noops\n", "a b.jsonl")), 1)
    dataset = ckptds.read_jsonl(f"{server.url}/a%20b.jsonl?key=se/cret")
    iterator = restored(dataset, state)
    assert next(iterator) == 2
    with pytest.raises(ValueError, match="line 3") as caught:
        next(iterator)
    assert "cret" not in f"{caught.value} {dataset!r}"


def test_a_listing_keeps_its_protocol_and_a_missing_file_is_an_error_at_once(server, write):
    write("", "a.txt")
    assert list(Dataset.list_files(f"{server.url}/*.txt")) == [f"{server.url}/a.txt"]
    assert list(ckptds.read_lines(f"{server.url}/a.txt")) == []
    for name, message in [("b.txt", r"b\.txt \(404\)"), ("*.csv", "no file matches"), ("", "is a folder")]:
        with pytest.raises(FileNotFoundError, match=message):
            ckptds.read_lines(f"{server.url}/{name}")
