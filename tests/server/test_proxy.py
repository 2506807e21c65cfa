"""`record`, as the command, in front of the local server and of a mock that tells what it got."""

import json
import queue
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx2
import pytest

from minitransformer.server.proxy import Proxy
from minitransformer.traffic.explain.log import parse_log
from tests.helpers import run
from tests.serving import Sdks, claude, gpt, response_to, start_server, text, user

LONG, KEY = "A fixed text. " * 80, "sk-not-a-real-key"
# With no JAX to import, the command would fail if it needed it.
COMMAND = "import sys; sys.modules['jax'] = None; from minitransformer.cli.app import main; main()"


@contextmanager
def recording(upstream, log):
    arguments = ["record", "--upstream", upstream, "--log", log, "--port", "0"]
    with subprocess.Popen(
        [sys.executable, "-c", COMMAND, *arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        proxy = SimpleNamespace(url=re.search(r"http://[\d.]+:\d+", process.stdout.readline())[0])
        try:
            yield proxy
        finally:
            process.terminate()
            proxy.console = process.communicate()[0]
    assert process.returncode == 0


class Upstream(BaseHTTPRequestHandler):
    """It sends one event, and the rest only once the test lets it."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.got.put((self.path, self.headers, body))
        self.send_response(307 if "moved" in self.path else 200)
        self.send_header("location", "/elsewhere")
        self.send_header("set-cookie", "session=1")
        self.end_headers()
        self.wfile.write(b'data: {"message": {"id": "m", "usage": {"input_tokens": 7}}}\n\n')
        self.server.may_go_on.wait(60)
        self.wfile.write(b'data: {"usage": {"output_tokens": 3}}\n\n')

    def log_message(self, *arguments):
        pass


@pytest.fixture
def upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), Upstream) as server:
        server.got, server.may_go_on = queue.Queue(), threading.Event()
        server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.may_go_on.set()
        server.shutdown()


def usages(path):
    return [each.reported for each in parse_log(path.read_text()).requests]


def test_each_api_is_recorded_with_the_usage_that_the_server_saw(tmp_path):
    server = start_server(log=tmp_path / "served")
    with recording(server.url, tmp_path / "log") as proxy:
        sdks = Sdks(SimpleNamespace(url=proxy.url, clock=server.clock), KEY)
        for stream in (False, True):
            with_usage = {"stream_options": {"include_usage": True}} if stream else {}
            for body in (
                claude(system=[text(LONG, "5m")]),
                gpt("gpt-4o", user(LONG), **with_usage),
                response_to("gpt-5.6", LONG),
            ):
                server.clock.now += 1
                list(sdks.create(body, stream=stream))
        assert (
            httpx2.get(f"{proxy.url}/v1/models").json()
            == httpx2.get(f"{server.url}/v1/models").json()
        )
    server.stop()
    assert usages(tmp_path / "log") == usages(tmp_path / "served")
    assert [usage.read > 0 for usage in usages(tmp_path / "log")] == 3 * [False] + 3 * [True]
    assert proxy.console.count("not recorded") == 1


def test_a_stream_is_passed_on_as_it_comes_and_no_key_is_written(upstream, tmp_path):
    body = json.dumps(claude(mcp_servers=[{"authorization_token": KEY}]), indent=3).encode()
    with recording(f"{upstream.url}/{KEY}/", tmp_path / "log") as proxy:
        url = f"{proxy.url}/v1/messages?key={KEY}"
        with httpx2.stream("POST", url, content=body, headers={"x-api-key": KEY}) as response:
            lines = response.iter_lines()
            assert "input_tokens" in next(lines)
            upstream.may_go_on.set()
            assert "output_tokens" in "".join(lines)
    path, headers, got = upstream.got.get_nowait()
    assert (path, headers["x-api-key"], got) == (f"/{KEY}/v1/messages?key={KEY}", KEY, body)
    assert headers["host"] == upstream.url.removeprefix("http://")
    assert [(usage.prompt, usage.output) for usage in usages(tmp_path / "log")] == [(7, 3)]
    assert KEY not in (tmp_path / "log").read_text() + proxy.console


def test_a_stream_that_is_left_or_stopped_is_recorded_as_far_as_it_got(upstream, tmp_path):
    with httpx2.Client() as client, recording(upstream.url, tmp_path / "log") as proxy:
        left, stopped = (
            client.send(
                client.build_request("POST", f"{proxy.url}/v1/messages", json=claude(user(n))),
                stream=True,
            )
            for n in "ab"
        )
        streams = [response.iter_lines() for response in (left, stopped)]
        assert all("input_tokens" in next(lines) for lines in streams)
        left.close()
    assert [(usage.prompt, usage.output) for usage in usages(tmp_path / "log")] == [(7, 0)] * 2


def test_it_sends_only_to_its_upstream_and_serves_no_web_page(upstream, tmp_path, monkeypatch):
    upstream.may_go_on.set()
    monkeypatch.setenv("HTTP_PROXY", upstream.url)  # which would put the whole URL in the path
    monkeypatch.setenv("NO_PROXY", "")
    with recording(upstream.url, tmp_path / "log") as proxy:

        def post(path="/v1/messages", **options):
            options = options if "files" in options else {"json": claude(), **options}
            return httpx2.post(proxy.url + path, trust_env=False, **options).status_code

        refused = [
            post(headers={"origin": "https://page.invalid"}),
            post(headers={"sec-fetch-site": "cross-site"}),
            post(headers={"host": "page.invalid"}),
            post(headers={"content-type": "text/plain"}),
            post(files={"file": b"x"}),
            httpx2.post(
                f"{upstream.url}/v1/messages", proxy=proxy.url, json={}, trust_env=False
            ).status_code,
        ]
        assert (refused, upstream.got.qsize()) == ([403, 403, 400, 415, 415, 400], 0)
        assert post("/moved") == 307
        assert (
            post("//other.invalid/x")
            == post("/files", files={"f": b"x"}, headers={"x-api-key": KEY})
            == 200
        )
    got = [upstream.got.get_nowait() for _ in range(upstream.got.qsize())]
    assert [path.lstrip("/") for path, _, _ in got] == ["moved", "other.invalid/x", "files"]
    assert not any("cookie" in headers for _, headers, _ in got)


def test_an_upstream_that_is_down_is_a_502(upstream, tmp_path):
    upstream.shutdown()
    upstream.server_close()
    with recording(upstream.url, tmp_path / "log") as proxy:
        response = httpx2.post(f"{proxy.url}/v1/messages", json=claude())
    assert (response.status_code, (tmp_path / "log").read_text()) == (502, "")
    assert "ConnectError" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "url",
    ["api.invalid", "ftp://a.invalid", f"https://u:{KEY}@a.invalid", f"https://a.invalid?{KEY}"],
)
def test_a_bad_upstream_is_refused_and_not_repeated(url, tmp_path):
    with pytest.raises(ValueError, match="--upstream") as error:
        Proxy(url, tmp_path / "log", print)
    assert KEY not in str(error.value)


def test_a_log_that_cannot_be_kept_stops_it_at_the_start(upstream, tmp_path):
    code, _, errors = run(
        "record", "--upstream", upstream.url, "--log", str(tmp_path / "no" / "log")
    )
    assert (code, "cannot keep a private log" in errors) == (2, True)
