"""As much of the Hugging Face hub as its clients need to fetch a model or a dataset, on loopback."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
_API = re.compile(r"/api/(?:models|datasets)/(?P<name>[^/]+/[^/]+)(?:/(?P<what>[\w-]+)/[^/]+/?(?P<folder>.*))?")
_FILE = re.compile(r"/(?:datasets/)?(?P<name>[^/]+/[^/]+)/resolve/[^/]+/(?P<file>.+)")


class Hub(http.server.ThreadingHTTPServer):
    """`repositories` has each one's files by name. `is_down` is asked for each request, with its number."""

    def __init__(self, repositories, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.blobs, self.private = {}, {}  # of pushes
        self.repositories, self.requests, self.is_down = repositories, [], lambda number: False
        self.url = f"http://127.0.0.1:{self.server_port}"


@contextmanager
def running_hub(repositories, handler=None):
    with Hub(repositories, handler or Handler) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {path}")
        found = _API.fullmatch(path) or _FILE.fullmatch(path)
        files = self.server.repositories.get(found["name"]) if found else None
        if self.server.is_down(len(self.server.requests) - 1):
            self._reply(503)
        elif files is None:
            self._reply(404, error="RepoNotFound")
        elif found.re is _FILE:
            self._reply(200, files[found["file"]]) if found["file"] in files else self._reply(
                404, error="EntryNotFound"
            )
        else:
            self._describe(found, files, unquote(body.decode()))

    do_HEAD = do_POST = do_GET

    def _describe(self, found, files, asked):
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": _hash(data)} for name, data in files.items()
        ]
        if found["what"] == "paths-info":
            answer = [entry for entry in entries if entry["path"] in asked]
        elif found["what"] == "tree":
            answer = entries
        else:
            answer = {"id": found["name"], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        self._reply(404, error="EntryNotFound") if found["folder"] else self._reply(200, json.dumps(answer).encode())

    def _reply(self, status, content=b"", error=""):
        self.send_response(status)
        headers = {
            "Content-Length": len(content),
            "ETag": _hash(content),
            "X-Repo-Commit": COMMIT,
            "X-Error-Code": error,
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *arguments):
        pass


def _hash(content):
    return hashlib.sha1(content).hexdigest()
