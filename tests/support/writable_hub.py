"""The hub's routes for a push, on top of those for a download. Weights come through Git LFS, as without Xet."""

import base64
import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

from tests.support.hub import COMMIT, Handler, running_hub

TOKEN = "hf_may_write"
_ROUTE = re.compile(r"/(?:api/models/)?(?P<name>[^/]+/[^/]+?)(?:/|\.git/info/lfs/)(?P<what>[\w-]+)/(?P<rest>.+)")


def writable_hub(repositories):
    """A branch's files are in `repositories` as `owner/name@branch`. `private` has each repository that was created."""
    return running_hub(repositories, _Writable)


def client_variables(hub, folder, token=TOKEN):
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hf"), "HF_TOKEN": token, "HF_HUB_DISABLE_XET": "1"}
    return own | {"HF_HUB_CACHE": str(folder / "hf/hub"), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}


class _Writable(Handler):
    def do_PUT(self):
        content = self._body()
        self.server.blobs[hashlib.sha256(content).hexdigest()] = content
        self._reply(200)

    def do_GET(self):
        self._write("", {}, None) if "/auth-check" in self.path else super().do_GET()

    def do_POST(self):
        path, body = unquote(urlsplit(self.path).path), self._body()
        found = _ROUTE.fullmatch(path)
        self._write(path.rpartition("/")[2] if not found or "/repos/" in path else found["what"], body, found)

    def _write(self, what, body, found):
        self.server.requests.append(f"{self.command} {self.path}")
        if self.server.is_down(len(self.server.requests) - 1):
            return self._reply(503)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._reply(403, b'{"error": "This token may only read."}')
        action = getattr(self, f"_{what}", None) if what in ("create", "preupload", "objects", "commit") else None
        return self._reply(200, json.dumps(action(body, found) if action else {}).encode())

    def _create(self, body, _):
        asked = json.loads(body)
        name = f"{asked['organization']}/{asked['name']}"
        if name not in self.server.repositories:
            self.server.repositories[name] = {}
            self.server.private[name] = asked.get("private") or asked.get("visibility") == "private"
        return {"url": f"{self.server.url}/{name}"}

    def _preupload(self, body, _):
        paths = [each["path"] for each in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def _objects(self, body, _):
        upload = {"actions": {"upload": {"href": f"{self.server.url}/blob"}}}
        return {"objects": [each | upload for each in json.loads(body)["objects"]]}

    def _commit(self, body, found):
        name = found["name"] if found["rest"] == "main" else f"{found['name']}@{found['rest']}"
        files = self.server.repositories.setdefault(name, {})
        for entry in map(json.loads, body.splitlines()):
            kind, value = entry["key"], entry["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
        return {"commitUrl": f"{self.server.url}/{found['name']}/commit/{COMMIT}", "commitOid": COMMIT}

    def _body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))
