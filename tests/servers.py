"""Servers on loopback for tests and benchmarks: a web server, S3, and a proxy that adds delay and faults to either.

with web_server(folder) as web, Proxy(web.url) as proxy:
    proxy.fail(0.05)
    ckptds.read_lines(f"{proxy.url}/*.txt")
"""

import gzip
import http.client
import logging
import os
import random
import re
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

FAULTS = (500, 503, 429, "reset", "stall", "cut", "stall midway")
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
}
"""The environment in which an S3 client looks nowhere for credentials."""
KEY, SECRET = "made-up-key", "made-up-s3cret"


class Request(NamedTuple):
    method: str
    path: str
    size: int
    """Of the reply's body."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()
        self.requests = []
        self.delay = 0.0
        """Seconds before each reply."""

    @property
    def sent(self):
        return sum(request.size for request in self.requests)

    def wait_for(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.005)
        return condition()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, headers, body=b"", length=None):
        self.server.requests.append(Request(self.command, self.path, 0 if self.command == "HEAD" else len(body)))
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body) if length is None else length}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class _Files(_Handler, SimpleHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.translate_path(self.path)
        time.sleep(server.delay)
        if not server.admits(self):
            return self.reply(401, {})
        if os.path.isdir(path):
            server.requests.append(Request(self.command, self.path, 0))
            return getattr(SimpleHTTPRequestHandler, f"do_{self.command}")(self)
        if not os.path.exists(path):
            return self.reply(404, {})
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            size, headers = status.st_size, {"ETag": f'"{status.st_mtime_ns}-{status.st_ino}"'}
            wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            if server.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
                return self.reply(200, {"Content-Encoding": "gzip"}, gzip.compress(file.read()))
            if self.command == "HEAD":
                return self.reply(200, headers, length=size)
            if not wanted or not server.ranges:
                return self.reply(200, headers, file.read())
            if (start := int(wanted[1])) >= size:
                return self.reply(416, {"Content-Range": f"bytes */{size}"})
            body = os.pread(file.fileno(), min(int(wanted[2] or size) + 1, size) - start, start)
        self.reply(206, headers | {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{size}"}, body)

    do_HEAD = do_GET


def web_server(folder):
    """Serves a folder with ranges, ETags and index pages. Set `ranges`, `compresses`, `admits` or `delay`."""
    server = _Server(partial(_Files, directory=folder))
    server.ranges, server.compresses, server.admits = True, False, lambda request: True
    return server


class _Forwarding(_Handler):
    def do_GET(self):
        server = self.server
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = server.next_fault(self)
        time.sleep(server.delay)
        if isinstance(fault, int):
            return self.reply(fault, {})
        if fault in ("reset", "stall"):
            server.requests.append(Request(self.command, self.path, 0))
            return self.hang_up(wait=fault == "stall")
        status, headers, body = self.forward(sent)
        length = headers.pop("Content-Length", len(body))
        self.reply(status, headers, body[: len(body) // 2] if fault else body, length)
        if fault:
            self.hang_up(wait=fault == "stall midway")

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def forward(self, body):
        connection = http.client.HTTPConnection(self.server.target.removeprefix("http://"))
        try:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            connection.request(self.command, self.path, body or None, headers)
            reply = connection.getresponse()
            headers = {name.title(): value for name, value in reply.getheaders()}
            kept = {name: value for name, value in headers.items() if name not in ("Connection", "Transfer-Encoding")}
            return reply.status, kept, reply.read()
        finally:
            connection.close()

    def hang_up(self, wait):
        self.close_connection = True
        with suppress(OSError):
            if wait:  # Until the client gives up.
                self.connection.settimeout(60)
                self.connection.recv(1)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Proxy(_Server):
    """Passes requests on to `target`. A fault is a status to reply with, or another of `FAULTS`."""

    def __init__(self, target):
        super().__init__(_Forwarding)
        self.target = target
        self.faults = []
        """For the next requests, in order."""
        self.rule = lambda request: None
        """Gives the fault of each request after those."""
        self.injected = 0
        self.most_held = self._company = 0
        self._lock = threading.Lock()

    def hold_until(self, count):
        """Let no request through until `count` are waiting, which shows that a client sends them side by side."""
        self.most_held, self._company = 0, count

    def fail(self, share, kinds=FAULTS, seed=0):
        draw = random.Random(seed)
        self.rule = lambda request: draw.choice(kinds) if draw.random() < share else None

    def next_fault(self, request):
        with self._lock:
            fault = self.faults.pop(0) if self.faults else self.rule(request)
            self.injected += fault is not None
            self.most_held += self._company > 0
        if not self.wait_for(lambda: self.most_held >= self._company):
            self.most_held = self._company = 0
        return fault


class S3(NamedTuple):
    url: str
    backend: object

    def put(self, url, data):
        """Store an object without a request, and make its bucket if need be."""
        bucket, _, key = url.removeprefix("s3://").partition("/")
        self.make_bucket(bucket)
        self.backend.put_object(bucket, key, data.encode() if isinstance(data, str) else data)

    def make_bucket(self, name):
        if name not in self.backend.buckets:
            self.backend.create_bucket(name, "us-east-1")

    def delete(self, url):
        self.backend.delete_object(*url.removeprefix("s3://").split("/", 1))


def s3_options(endpoint):
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}


@contextmanager
def s3_server():
    """moto, in this process. The environment must be `OFFLINE`."""
    from moto.core.models import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield S3("http://{}:{}".format(*server.get_host_and_port()), s3_backends[DEFAULT_ACCOUNT_ID]["aws"])
    finally:
        server.stop()
