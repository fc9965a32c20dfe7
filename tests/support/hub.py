"""A stand-in for the Hugging Face hub on loopback, which records its requests."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0" * 20


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        path = unquote(address.path)
        self.server.requests.append(f"{self.command} {path}")
        api = re.fullmatch(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/[^/]+/?(.*))?", path)
        download = re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        files = self.server.repositories.get((api or download or [None, None])[1])
        if files is None:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif download:
            self.send_file(files.get(download[2]))
        elif api[2] == "tree":
            self.send_tree(files, api[3], parse_qs(address.query).get("recursive", [""])[0].lower() == "true")
        else:
            siblings = [{"rfilename": name} for name in files]
            self.answer(200, json.dumps({"id": api[1], "sha": COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_POST = do_GET

    def send_tree(self, files, folder, recursive):
        prefix, entries = f"{folder}/" if folder else "", {}
        for name, content in files.items():
            parts = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
            for depth in range(1, len(parts) + 1 if recursive else min(len(parts), 1) + 1):
                path = prefix + "/".join(parts[:depth])
                kind = "file" if path == name else "directory"
                entries[path] = {"type": kind, "path": path, "size": len(content), "oid": _oid(content)}
        if entries:
            self.answer(200, json.dumps(list(entries.values())).encode())
        else:
            self.send_file(None)

    def send_file(self, content):
        if content is None:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.answer(206, content[int(span[1]) : int(span[2]) + 1])
        else:
            self.answer(200, content, {"ETag": f'"{_oid(content)}"'})

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _oid(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def mock_hub(repositories):
    """`repositories` maps owner/name to its files' contents. Yields the environment to reach it, and the requests."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.requests = repositories, []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        try:
            yield environment, server.requests
        finally:
            server.shutdown()
