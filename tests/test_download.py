"""Downloads, from a server on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fedduet.data.jobs import Archive
from fedduet.errors import UserError

CONTENT = bytes(range(256)) * 1024


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            requests.append((self.path, start))
            body = b"<html>Sign in</html>" if self.path == "/page" else CONTENT[start:]
            self.send_response(404 if self.path == "/gone" else 206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: 1 << 17] if self.path == "/cut" else body)

    def fetch(*paths):
        urls = [f"http://127.0.0.1:{server.server_port}{path}" for path in paths]
        job = Archive(name="data.zip", sha256=hashlib.sha256(CONTENT).hexdigest(), urls=urls)
        return job.ensure(tmp_path).read_bytes(), requests

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield fetch
        server.shutdown()


def test_a_cut_download_resumes(fetch):
    assert fetch("/cut") == (CONTENT, [("/cut", 0), ("/cut", 1 << 17)])


def test_the_next_mirror_follows_a_bad_one(fetch):
    assert fetch("/gone", "/page", "/ok") == (CONTENT, [("/gone", 0), ("/page", 0), ("/ok", 0)])


def test_a_wrong_file_is_refused_and_not_kept(fetch, tmp_path):
    with pytest.raises(UserError, match=r"(?s)checksum.*archives=FOLDER"):
        fetch("/page")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
