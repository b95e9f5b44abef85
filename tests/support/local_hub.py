"""A server on the loopback address that answers huggingface_hub as the hub does."""

import hashlib
import json
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_FILE = re.compile(r"/(?P<repo>(?:spaces/)?[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_RANGE = re.compile(r"bytes=(\d+)-(\d+)")
_API = re.compile(
    r"/api/(?:models/)?(?P<repo>(?:spaces/)?[^/]+/[^/]+)"
    r"(?:/(?P<kind>tree|revision)/(?P<revision>[^/]+))?"
)


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.gated, self.requests = {}, {}, set(), []
        #: The bytes of files that have been asked for.
        self.n_sent, self.honours_ranges = 0, True

    def upload(self, repo, files, branch="main"):
        """Returns the new commit."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = self.commits.get(self.refs.get((repo, branch)), {}) | files
        self.refs[repo, branch] = self.refs[repo, commit] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # The client has read all that it wants.
                self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self._send(404)
        repo = match["repo"]
        if (repo, "main") not in hub.refs:
            return self._send(401, X_Error_Code="RepoNotFound")
        if not (commit := hub.refs.get((repo, unquote(match["revision"] or "main")))):
            return self._send(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        if match.re is _API:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)}
                for name, data in files.items()
            ]
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._send(200, json.dumps(tree if match["kind"] == "tree" else info).encode())
        if repo in hub.gated:
            return self._send(401, X_Error_Code="GatedRepo", X_Error_Message="Restricted. " * 40)
        if (data := files.get(unquote(match["file"]))) is None:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        status, etag = 200, _oid(data)
        if hub.honours_ranges and (span := _RANGE.fullmatch(self.headers.get("Range", ""))):
            status, data = 206, data[int(span[1]) : int(span[2]) + 1]
        hub.n_sent += len(data) if self.command == "GET" else 0
        return self._send(status, data, ETag=f'"{etag}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


def _oid(data):
    return hashlib.sha1(data).hexdigest()
