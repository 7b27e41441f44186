"""Downloads, from a server on loopback."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from fedduet.core.errors import UserError
from fedduet.data import download
from fedduet.data.jobs import Archive
from fedduet.pipeline.builder import ensure

CONTENT = bytes(range(256)) * 1280
STEP = 1 << 16


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            requests.append((self.path, start))
            page, calls = self.path == "/page", len(requests)
            body = b"<html>Sign in</html>" if page else CONTENT[start:]
            status = 206 if start and not page else 200
            if self.path == "/gone" or (self.path == "/busy" and calls < 3):
                status = 503
            elif self.path == "/restart":
                status, body = 200, CONTENT
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if page else "application/zip")
            if self.path != "/short":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            sent = {"/cut": body[:STEP], "/short": body[:STEP], "/other": body[::-1], "/dead": b""}
            self.wfile.write(sent.get(self.path, body))

    def fetch(*paths):
        urls = [f"http://127.0.0.1:{server.server_port}{path}" for path in paths]
        job = Archive(name="data.zip", sha256=hashlib.sha256(CONTENT).hexdigest(), urls=urls)
        return ensure(job, tmp_path).read_bytes(), requests

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield fetch
        server.shutdown()


def test_a_download_resumes_for_as_long_as_it_gains_ground(fetch):
    assert fetch("/cut") == (CONTENT, [("/cut", STEP * i) for i in range(5)])


def test_a_busy_server_is_tried_again(fetch):
    assert fetch("/busy") == (CONTENT, [("/busy", 0)] * 3)


def test_the_next_mirror_follows_a_bad_one(fetch):
    paths = ("/gone", "/page", "/other", "/ok")
    assert fetch(*paths) == (CONTENT, [(path, 0) for path in paths])


def test_an_error_page_does_not_replace_what_has_arrived(fetch):
    assert fetch("/cut", "/page", "/ok")[1][-1] == ("/ok", STEP)


def test_a_host_that_crawls_is_left_once_and_then_borne(fetch, monkeypatch):
    monkeypatch.setattr(download, "PATIENCE", 0)
    monkeypatch.setattr(download, "CRAWL", 1e15)
    assert fetch("/slow", "/gone") == (CONTENT, [("/slow", 0), ("/gone", STEP), ("/slow", STEP)])


def test_a_server_that_cannot_resume_sends_it_all(fetch):
    assert fetch("/cut", "/restart")[0] == CONTENT


@pytest.mark.parametrize(
    ("path", "reason"),
    [("/page", "a web page"), ("/other", "checksum"), ("/short", "checksum"), ("/dead", "broken")],
)
def test_a_wrong_file_is_refused_with_the_place_for_the_right_one(fetch, tmp_path, path, reason):
    with pytest.raises(UserError, match=rf"(?s){reason}.*archives=FOLDER") as caught:
        fetch(path)
    assert not list(tmp_path.rglob("data.zip"))
    Path(re.search(r"put it at (.*?), or", str(caught.value))[1]).write_bytes(CONTENT)
    assert fetch(path)[0] == CONTENT
