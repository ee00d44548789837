"""Models as a store sees them, and a file server that can misbehave."""

import re
import socket
import threading
import zlib
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np

from layershift.model_io.gguf_reader import GGUFFile
from layershift.stores.experts.conformance import _all_experts
from layershift.stores.experts.local import DiskStore
from tests.support import DATA

GRANITE = DATA / "granitemoe.gguf"


@contextmanager
def experts_of(path):
    with GGUFFile.open(path) as file:
        yield _all_experts(file)


def fetch(store, key):
    (read,) = store.lease([key])
    try:
        return bytes(read.result())
    finally:
        store.release([key])


def refuse_streaming(monkeypatch, matrices=np.s_[:, :]):
    """Make the kernel's reads of these [expert, matrix] fail, as if they were only on the disk."""
    real = DiskStore.places

    def places(store, layer):
        found = real(store, layer)
        found[..., 0][matrices] = -1
        return found

    monkeypatch.setattr(DiskStore, "places", places)


def faults_in(verdicts):
    assert verdicts
    return {rule: fault for rule, fault in verdicts.items() if fault}


def flipped(data, *offsets):
    changed = bytearray(data)
    for offset in offsets:
        changed[offset] ^= 0xFF
    return bytes(changed)


class FileServer(ThreadingHTTPServer):
    """On loopback. A request meets the next of `faults`, or else `lasting`, or else none."""

    request_queue_size = 128

    def __init__(self, *paths):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {path.name: path.read_bytes() for path in paths}
        self.faults, self.lasting = deque(), None
        self.validator, self.edition = "ETag", 0
        self.requests = []  # the path and headers of each
        self.hanging, self.ending = threading.Event(), threading.Event()

    def url(self, name=GRANITE.name, login=""):
        return f"http://{login}127.0.0.1:{self.server_port}/{name}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.ending.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # the store hangs up on what it does not want
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers))
        if self.path.startswith("/moved/"):
            return self.answer(302, {"Location": self.path.removeprefix("/moved")})
        try:
            fault = server.faults.popleft()
        except IndexError:
            fault = server.lasting
        data = server.files.get(unquote(self.path.partition("?")[0][1:]))
        if data is None or isinstance(fault, int):
            return self.answer(fault or 404)
        if fault == "hang":
            return self.hang()
        if fault == "hang up":
            return self.connection.shutdown(socket.SHUT_RDWR)
        if fault == "ignore ranges":  # the body never comes, so a store that read it would hang
            self.answer(200, length=len(data))
            return self.hang()
        return self.send_range(data, fault)

    def send_range(self, data, fault):
        server = self.server
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if first >= len(data):
            return self.answer(416, {"Content-Range": f"bytes */{len(data)}"})
        first -= fault == "other range" and first > 0
        body = data[first : last + 1]
        headers = {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(data)}"}
        if server.validator:
            headers[server.validator] = f'"{zlib.crc32(data)}-{server.edition}"'
        self.answer(206, headers, len(body))
        self.close_connection = fault == "drop"
        return self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    def answer(self, status, headers=None, length=0):
        self.send_response(status)
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def hang(self):
        self.server.hanging.set()
        self.server.ending.wait()
        self.close_connection = True
