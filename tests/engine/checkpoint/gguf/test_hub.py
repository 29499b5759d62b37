"""`repository:tag`, through the hub's own client and a stand-in for the hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.gguf.files import find_files
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.options import EngineOptions
from tests.support.gguf_files import write

NAME = "someone/model-GGUF"
COMMITS = {"main": "2" * 40, "v1": "1" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        route = rf"/(?:api/models/)?{NAME}(?:/(\w+)/(\w+)/?(.*))?"
        match = re.fullmatch(route, unquote(urlsplit(self.path).path))
        if not match:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        kind, revision, filename = match.groups("main")
        if (commit := COMMITS.get(revision, revision)) not in COMMITS.values():
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.commits[commit] | {".gitattributes": b"*"}
        if kind == "tree":
            listed = [{"type": "file", "path": x, "size": len(files[x]), "oid": x} for x in files]
            return self._send(200, json.dumps(listed).encode())
        if kind != "resolve":
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
            return self._send(200, json.dumps(info).encode())
        if filename not in files:
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = files[filename]
        headers = {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, data[int(span[1]) : int(span[2]) + 1], headers)
        return self._send(200, data, headers)

    do_HEAD = do_GET

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each commit's files."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits = {commit: {} for commit in COMMITS.values()}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield {ref: server.commits[commit] for ref, commit in COMMITS.items()}
    server.shutdown()
    server.server_close()


def start(name, **options):
    options = EngineOptions(kernels="reference", **options)
    return Engine(open_checkpoint(name, options), options)


def downloaded(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").rglob("*.gguf") if path.is_symlink())


def test_a_tag_and_a_revision_choose_the_files_which_then_serve_offline(
    hub, llama, tmp_path, monkeypatch
):
    write(tmp_path / "m-Q8_0.gguf", *llama, split_max_tensors=12)
    hub["v1"] |= {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub["v1"] |= {"mmproj-m-Q8_0.gguf": b"", "m-Q4_0.gguf": b""}
    expected = start(str(tmp_path / "m-Q8_0-00001-of-00002.gguf")).numerics_id
    assert start(f"{NAME}:q8_0", revision="v1").numerics_id == expected
    assert downloaded(tmp_path) == ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
    with pytest.raises(StartupError, match="has no revision v9"):
        start(f"{NAME}:Q8_0", revision="v9")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start(f"{NAME}:Q8_0", revision="v1").numerics_id == expected
    with pytest.raises(StartupError, match=r"cached copy of .* no GGUF tagged Q4_0; it has Q8_0"):
        start(f"{NAME}:Q4_0", revision="v1")


def test_a_file_is_refused_before_it_is_downloaded(hub, llama, tmp_path):
    data = Path(write(tmp_path / "x.gguf", *llama)).read_bytes()
    hub["main"] |= {"m-Q8_0.gguf": data, "m-Q4_0.gguf": data[:-100]}
    with pytest.raises(StartupError, match=f"m-Q4_0.gguf of {NAME}: it is cut off"):
        start(f"{NAME}:Q4_0")
    with pytest.raises(StartupError, match="not enough memory"):
        start(f"{NAME}:Q8_0", kv_cache_memory_bytes=1 << 60)
    assert not downloaded(tmp_path)


@pytest.mark.parametrize("others", [{}, {"config.json": b"{}"}])
def test_a_repository_without_a_tag_lists_its_tags(hub, others):
    hub["main"] |= dict.fromkeys(["m-Q8_0.gguf", "m.q4_k_m.gguf", "mmproj-F16.gguf"], b"") | others
    with pytest.raises(StartupError, match=f"as in {NAME}:Q4_K_M, from Q4_K_M, Q8_0$"):
        start(NAME)


def test_a_tag_matches_whole(tmp_path):
    names = ["m-bf16", "m-f16", "m-Q6_K_L", "m-Q6_K", "m-UD-Q4_K_XL", "a-Q4_0", "b_q4_0", "model"]
    for name in names:
        (tmp_path / f"{name}.gguf").touch()
    chosen = {"F16": "m-f16", "q6_k": "m-Q6_K", "Q4_K_XL": "m-UD-Q4_K_XL", "model.gguf": "model"}
    for tag, name in chosen.items():
        assert find_files(f"{tmp_path}:{tag}", None).names == (f"{name}.gguf",)
    with pytest.raises(StartupError, match=r"several files of Q4_0; .*: a-Q4_0.gguf, b_q4_0.gguf"):
        find_files(f"{tmp_path}:Q4_0", None)
    with pytest.raises(StartupError, match="no GGUF tagged Q4_K; it has BF16, F16, Q4_0"):
        find_files(f"{tmp_path}:Q4_K", None)
