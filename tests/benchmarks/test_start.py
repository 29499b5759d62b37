"""The start-up benchmark, on a server whose child holds a known amount of memory."""

import sys

import click
import pytest

from benchmarks import start

SERVER = """
import subprocess, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "model"}]}')
    do_POST = do_GET

hold = "held = b'x' * 100_000_000; print(flush=True); open(0).read()"
child = subprocess.Popen([sys.executable, "-Sc", hold], stdin=-1, stdout=-1)
child.stdout.readline()
HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports PSS")
def test_a_childs_memory_counts(monkeypatch):
    monkeypatch.setattr(start, "_SETTLE_SECONDS", 0)
    measured = start.measure((sys.executable, "-Sc", SERVER, "{port}"), timeout=60)
    assert 100 < measured.settled_mb <= measured.peak_mb < 160


def test_a_server_that_exits_shows_its_log():
    with pytest.raises(click.ClickException, match="no token came:\nbad flag"):
        start.measure((sys.executable, "-c", "exit('bad flag')"), timeout=60)
