"""As much of a model hub as its client needs to download, on loopback."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import close_session, constants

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
        self.commit = COMMIT
        self.older = {}
        # Given "info", "tree", "HEAD file" or "GET file", gives a status, "stall", "drop" or None.
        self.fault = lambda call: None
        self.outwaited = False
        self.closing = threading.Event()

    def push(self, changes):
        """Move the branches to a new commit."""
        self.older[self.commit] = self.files
        self.files = self.files | changes
        self.commit = f"{len(self.older):040x}"

    def server_close(self):
        self.closing.set()
        super().server_close()


def serve_hub(files, cache, monkeypatch):
    """For a fixture: yield a hub with these files, the only one that the client can reach."""
    server = StubHub(files)
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "DOWNLOAD_CHUNK_SIZE": 50_000,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "*")
    connect = socket.create_connection

    def connect_to_stub(address, *args, **kwargs):
        if address != server.server_address:
            pytest.fail(f"the hub's client was about to reach {address}")
        return connect(address, *args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", connect_to_stub)
    # The client keeps its proxies and connections, which must not pass in or out of a test.
    close_session()
    threading.Thread(target=server.serve_forever, args=[0.005]).start()
    yield server
    close_session()
    server.shutdown()
    server.server_close()
    assert not server.outwaited


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = _API.match(self.path) or _FILE.match(self.path)
        self.commit = route[3] if route and route[3] in hub.older else hub.commit
        files = hub.older.get(self.commit, hub.files)
        if not route or route[1] != REPOSITORY:
            self._reply(404, error="RepoNotFound")
        elif fault := hub.fault(self._call(route)):
            self._fail(fault)
        elif route[3] not in ("main", "v1", self.commit):
            self._reply(404, error="RevisionNotFound")
        elif route[2] == "revision":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": REPOSITORY, "sha": self.commit, "siblings": siblings}
            self._reply(200, json.dumps(info).encode())
        elif route[2] == "tree" and not hub.lists_trees:
            self._reply(404)
        elif route[2] == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
                for name, content in files.items()
            ]
            self._reply(200, json.dumps(entries).encode())
        elif hub.gated:
            self._reply(403, error="GatedRepo")
        else:
            if self.command == "GET":
                hub.downloads.append(route[4])
            self._reply(200, files[route[4]])

    do_HEAD = do_GET  # noqa: N815

    def _call(self, route):
        if route[2] == "resolve":
            return f"{self.command} {route[4]}"
        return "info" if route[2] == "revision" else "tree"

    def _fail(self, fault):
        if fault == "stall":
            # A client without a timeout gets here, and fails its test instead of hanging it.
            self.server.outwaited |= not self.server.closing.wait(20)
        elif fault != "drop":
            self._reply(fault)

    def _reply(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{_digest(body)}"')
        self.send_header("X-Repo-Commit", self.commit)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
