"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee00" * 5


class StandInHub(ThreadingHTTPServer):
    """Serves `files` as the repository org/repo."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {}
        self.gated = False
        self.requests = 0
        self.downloads = []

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
            siblings = [{"rfilename": name, "size": len(data)} for name, data in hub.files.items()]
            info = {"id": "org/repo", "sha": COMMIT, "siblings": siblings}
            return self.answer(200, {}, json.dumps(info).encode())
        name = path.removeprefix(f"/org/repo/resolve/{COMMIT}/")
        if name not in hub.files:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if hub.gated:
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append(name)
        etag = hashlib.sha256(hub.files[name]).hexdigest()
        return self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{etag}"'}, hub.files[name])

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
