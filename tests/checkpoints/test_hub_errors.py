"""What a user is told when the hub refuses a download. A server on this machine plays the hub."""

import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from minitransformer.checkpoints.files import CheckpointError, checkpoint_folder


class Hub(BaseHTTPRequestHandler):
    """As the real one does, it lists a gated model's files to anyone, and refuses the files."""

    def do_GET(self):
        if "/broken" in self.path:
            self.answer(400)
        elif "/gated" not in self.path:
            self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in self.path:
            self.answer(200, [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}])
        elif self.path.startswith("/api/"):
            self.answer(200, {"id": "maker/gated", "sha": "a" * 40})
        else:
            self.answer(401, headers={"X-Error-Code": "GatedRepo"})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, content=None, headers=None):
        body = json.dumps(content).encode() if content else b""
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        download = partial(
            huggingface_hub.snapshot_download, endpoint=address, cache_dir=tmp_path, token=False
        )
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maker/gated", "accept its licence at https://huggingface.co/maker/gated, then log in"),
        ("maker/missing", "no such model or folder as maker/missing: check the spelling"),
        ("maker/broken", "could not download maker/broken"),
    ],
)
def test_a_refusal_says_what_to_do(hub, name, message):
    with pytest.raises(CheckpointError, match=message):
        checkpoint_folder(name, ["config.json"])
