"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee00" * 5
PIECE = 1 << 16


@dataclass(frozen=True)
class Padded:
    """A file too large to hold: these bytes, then zeros."""

    start: bytes
    size: int

    def __len__(self):
        return self.size

    def __getitem__(self, part):
        return self.start[part].ljust(min(part.stop, self.size) - part.start, b"\0")


class StandInHub(ThreadingHTTPServer):
    """Serves `files` as the repository org/repo."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {}
        self.gated = self.ignores_ranges = False
        self.requests = self.sent_bytes = 0
        self.downloads = []  # the files whose last byte was sent
        self.interruptions = []  # at each of these counts of `sent_bytes`, an answer breaks off
        self.on_interruption = lambda: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def sha256(self, name):
        data = self.files[name]
        return hashlib.sha256(data.start if isinstance(data, Padded) else data).hexdigest()

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if listing := re.fullmatch(r"/api/models/org/repo(?:/revision/(.+))?", path):
            if listing[1] not in (None, "main", COMMIT):
                return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            info = {
                "id": "org/repo",
                "sha": COMMIT,
                "siblings": list(map(self.describe, hub.files)),
            }
            return self.answer(200, {}, json.dumps(info).encode())
        name = path.removeprefix(f"/org/repo/resolve/{COMMIT}/")
        if name not in hub.files:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if hub.gated:
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        return self.send_file(name)

    def do_HEAD(self):
        self.do_GET()

    def describe(self, name):
        size = len(self.server.files[name])
        lfs = {"size": size, "sha256": self.server.sha256(name), "pointerSize": 130}
        return {"rfilename": name, "size": size, "lfs": lfs}

    def send_file(self, name):
        hub, data = self.server, self.server.files[name]
        status, start, stop = 200, 0, len(data)
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hub.sha256(name)}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked and not hub.ignores_ranges:
            status, start, stop = 206, int(asked[1]), int(asked[2]) + 1
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        self.answer(status, headers | {"Content-Length": str(stop - start)})
        with suppress(ConnectionError):
            for at in range(start, stop, PIECE) if self.command == "GET" else ():
                if hub.interruptions and hub.sent_bytes >= hub.interruptions[0]:
                    hub.interruptions.pop(0)
                    return hub.on_interruption()
                piece = data[at : min(at + PIECE, stop)]
                hub.sent_bytes += len(piece)
                hub.downloads += [name] * (at + len(piece) == len(data))
                self.wfile.write(piece)
        return None

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
