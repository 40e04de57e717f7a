"""As much of the Hugging Face hub as its client needs for a download, on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import huggingface_hub

from ppfleetx.data import download

COMMIT = "c0ffee00" * 5


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {COMMIT: repositories}
        """For each commit, the files of each repository of the owner `us`. The last is `main`."""
        self.failures = []
        """The status and headers of the next answers."""
        self.gated, self.downloaded = set(), []

    def answer(self, method, path):
        if self.failures:
            return *self.failures.pop(0), b"{}"
        name, action, revision, file = re.fullmatch(r"[/a-z]*?/us/(\w+)(?:/(\w+)/(\w+)/?(.*))?", path).groups()
        commit = list(self.commits)[-1] if revision in (None, "main") else revision
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"{}"
        if (files := self.commits[commit].get(name)) is None:
            return 404, {}, b"{}"
        if action == "resolve" and name in self.gated:
            return 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request is awaiting a review."}, b"{}"
        if action == "resolve":
            body = files[file]
            self.downloaded += [file] * (method == "GET")
        elif action == "tree":
            entries = ({"path": path, "size": len(data), "oid": _digest(data)} for path, data in files.items())
            body = json.dumps([{"type": "file", **entry} for entry in entries]).encode()
        else:
            body = json.dumps({"id": name, "sha": commit, "siblings": [{"rfilename": one} for one in files]}).encode()
        return 200, {"X-Repo-Commit": commit, "ETag": _digest(body)}, body


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
        status, headers, body = self.server.answer(self.command, path)
        self.send_response(status)
        for key, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(repositories, cache, monkeypatch):
    """Downloads go to this hub and this cache for the rest of the test."""
    with Hub(repositories) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        real = huggingface_hub.snapshot_download
        local = {"endpoint": f"http://127.0.0.1:{hub.server_port}", "cache_dir": cache, "token": False}
        monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **more: real(name, **more, **local))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(download, "_commits", {})
        try:
            yield hub
        finally:
            hub.shutdown()
