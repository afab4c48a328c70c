"""A look-alike of the Hugging Face hub on 127.0.0.1, which serves local folders as the commits of one dataset."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

DATASET = "owner/pets"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.requests = {}, {}, []
        self.limit = lambda _: None  # For a request that is over the rate limit, it gives the seconds to wait.

    def commit(self, folder, branch="main"):
        """Make the folder's files the branch's newest commit, and return its hash."""
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.commits[sha] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.branches[branch] = sha
        return sha


@contextmanager
def serving_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _entries(files):
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    entries = {path: {"type": "directory", "path": path, "oid": "0"} for path in folders}
    for path, data in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    return entries


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append(self.path)
        if (seconds := self.server.limit(self.path)) is not None:
            return self._send(b"{}", 429, {"RateLimit": f'"resolvers";r=0;t={seconds}'})
        url = urlsplit(self.path)
        parts = re.fullmatch(rf"(?:/api)?/datasets/{DATASET}(?:/([\w-]+)/([^/]+)/?(.*))?", url.path)
        if parts is None:
            return self._missing("RepoNotFound")
        action, revision, path = parts[1] or "revision", unquote(parts[2] or "main"), unquote(parts[3] or "")
        sha = self.server.branches.get(revision, revision)
        if sha not in self.server.commits:
            return self._missing("RevisionNotFound")
        files = self.server.commits[sha]
        if action == "revision":
            return self._send(json.dumps({"id": DATASET, "sha": sha}).encode())
        if action == "resolve":
            return self._file(files[path]) if path in files else self._missing("EntryNotFound")
        entries = _entries(files)
        if action == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self._send(json.dumps([entries[path] for path in wanted if path in entries]).encode())
        if path and entries.get(path, {}).get("type") != "directory":
            return self._missing("EntryNotFound")
        prefix, is_deep = f"{path}/".lstrip("/"), "recursive=true" in url.query.lower()
        below = [name for name in entries if name.startswith(prefix) and (is_deep or "/" not in name[len(prefix) :])]
        return self._send(json.dumps([entries[name] for name in below]).encode())

    do_POST = do_GET

    def _file(self, data):
        ends = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if ends is None:
            return self._send(data)
        return self._send(data[int(ends[1]) : int(ends[2] or len(data)) + 1], 206)

    def _missing(self, code):
        self._send(b"{}", 404, {"X-Error-Code": code})

    def _send(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
