"""As much of a model hub as its client needs to download, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34
REPOSITORY = "someone/tiny"

_API = re.compile(r"/api/models/([^/]+/[^/]+)/(tree|revision)/([^/?]+)")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class StubHub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.gated = False
        self.lists_trees = False
        self.requests = []
        self.downloads = []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = _API.match(self.path) or _FILE.match(self.path)
        if not route or route[1] != REPOSITORY:
            self._reply(404, error="RepoNotFound")
        elif route[3] not in ("main", "v1", COMMIT):
            self._reply(404, error="RevisionNotFound")
        elif route[2] == "revision":
            siblings = [{"rfilename": name} for name in hub.files]
            info = {"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}
            self._reply(200, json.dumps(info).encode())
        elif route[2] == "tree" and not hub.lists_trees:
            self._reply(404)
        elif route[2] == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
                for name, content in hub.files.items()
            ]
            self._reply(200, json.dumps(entries).encode())
        elif hub.gated:
            self._reply(403, error="GatedRepo")
        else:
            if self.command == "GET":
                hub.downloads.append(route[4])
            self._reply(200, hub.files[route[4]])

    do_HEAD = do_GET  # noqa: N815

    def _reply(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{_digest(body)}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
