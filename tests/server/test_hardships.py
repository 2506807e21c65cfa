"""The server when clients leave or stall, when pages post to it, and when its outputs fail."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import anthropic
import httpx2
import pytest

from minitransformer.server import downloads, uploads
from minitransformer.server.limits import MAX_UPLOADS
from minitransformer.server.reporting import Reporter
from minitransformer.traffic.explain.log import parse_log
from tests.serving import Sdks, claude, gpt, response_to, start_server, text, user, wait_until
from tests.steps import gated, watching

ROUTES = ["/v1/messages", "/v1/chat/completions", "/v1/messages/count_tokens"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and file modes")


@pytest.fixture
def server(tmp_path):
    lines = []
    server = start_server(show=lines.append, log=tmp_path / "log.jsonl")
    server.lines, server.log = lines, tmp_path / "log.jsonl"
    with httpx2.Client(base_url=server.url, timeout=60) as server.http:
        yield server
    server.stop()


def post_by_hand(url, content, missing=0, route="/v1/messages"):
    """A connection that has sent a request, less the last `missing` bytes of its body."""
    host, port = url.removeprefix("http://").split(":")
    connection = socket.create_connection((host, int(port)), timeout=60)
    length = len(content.encode()) + missing
    head = f"POST {route} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {length}"
    connection.sendall(f"{head}\r\n\r\n{content}".encode())
    return connection


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"content-type": "text/plain", "origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"content-type": "text/plain; note=application/json"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
    ],
)
def test_what_a_web_page_can_send_is_neither_run_nor_logged(server, headers, status):
    for route in ROUTES:
        answer = server.http.post(route, content=json.dumps(claude(model="tiny")), headers=headers)
        assert (answer.status_code, "message" in answer.json()["error"]) == (status, True)
    assert (server.engine.store.stats().misses, server.log.read_text()) == (0, "")


def test_bodies_are_tokenized_one_at_a_time(server):
    tokenizer, threads_seen = server.engine.tokenizer, set()
    real = tokenizer.encode_framed
    tokenizer.encode_framed = lambda *a: threads_seen.add(threading.get_ident()) or real(*a)
    body = claude(user("x" * 50_000), model="tiny")
    with ThreadPoolExecutor(6) as threads:
        answers = threads.map(lambda route: server.http.post(route, json=body), ROUTES * 2)
        assert [answer.status_code for answer in answers] == [400, 400, 200] * 2
    assert len(threads_seen) == 1


@pytest.mark.slow
def test_stalled_uploads_block_nobody_and_do_not_delay_a_stop(server, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_SILENCE", 3600)
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(post_by_hand(server.url, "{", missing=99))
            for _ in range(MAX_UPLOADS + 1)
        ]
        assert b" 408 " in stalled[0].recv(999)  # the oldest made way
        assert Sdks(server).send(claude()).output == 2
        server.stop()
        assert b" 408 " in stalled[-1].recv(999)


def test_a_stalled_upload_times_out(server, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_SILENCE", 0.05)
    with post_by_hand(server.url, "{", missing=99) as stalled:
        assert b" 408 " in stalled.recv(999)


def ask_for_a_large_reply(server, stream=True):
    """A response repeats its tools, and a deferred one is no part of the prompt."""
    tool = {"type": "function", "name": "f", "defer_loading": True, "description": "é" * 10**6}
    body = response_to("gpt-5.6", "Hi", tools=[tool], stream=stream)
    connection = post_by_hand(
        server.url, json.dumps(body, ensure_ascii=False), route="/v1/responses"
    )
    assert b" 200 " in connection.recv(99)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_does_not_read_loses_its_place(server, monkeypatch, stream):
    monkeypatch.setattr(downloads, "MAX_NOT_READING", 0.05)
    with ask_for_a_large_reply(server, stream):
        wait_until(lambda: not server.server_state.connections and not server.routes.in_flight)
    assert len(server.log.read_text().splitlines()) == 1


def test_a_client_that_does_not_read_does_not_hold_up_a_stop(server, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_NOT_READING", 3600)
    monkeypatch.setattr(downloads, "MAX_READING_AFTER_STOP", 0)
    with ask_for_a_large_reply(server):
        server.stop()
        assert not server.server_state.connections  # uvicorn leaves those that it gave up on


def test_a_slow_reader_gets_its_whole_stream(server, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_NOT_READING", 1)
    with ask_for_a_large_reply(server) as connection:
        for _ in range(40):  # too little to empty any of the server's buffers
            time.sleep(0.04)
            tail = connection.recv(2**15)
        while not tail.endswith(b"\r\n0\r\n\r\n"):  # the last chunk
            more = connection.recv(2**20)
            assert more
            tail = tail[-9:] + more


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("model", "read_on_retry"), [("tiny", 512), ("claude-sonnet-4-6", 0)])
def test_a_client_that_leaves_in_its_prefill_frees_its_pages_and_is_logged(
    server, stream, model, read_on_retry
):
    body = claude(system=[text("A fixed text. " * 80, "5m")], model=model, stream=stream)
    with watching(server.engine) as steps, gated(server.engine) as gate:
        with post_by_hand(server.url, json.dumps(body)), post_by_hand(server.url, json.dumps(body)):
            gate.entered.get(timeout=60)
            wait_until(lambda: len(server.routes.submitted) == 2)  # one runs, and one waits
        wait_until(lambda: not server.routes.submitted)
        gate.set()
        wait_until(lambda: server.routes.in_flight == 0)
    stats = server.engine.store.stats()
    assert (len(steps), stats.tokens, stats.used_bytes) == (1, 512, stats.bytes)
    assert server.lines[-1].endswith("the client left")
    server.http.post("/v1/messages", json=body)
    left, retried = (json.loads(line)["response"] for line in server.log.read_text().splitlines())
    assert (left["usage"]["input_tokens"], left["stop_reason"]) == (1120 + 31, None)
    assert retried["usage"]["cache_read_input_tokens"] == read_on_retry


@pytest.mark.parametrize("content", [None, "Found", [text("Found")], 3])
def test_anthropics_tool_result_on_openais_route_is_a_400(server, content):
    part = {"type": "tool_result", "tool_use_id": "t", "content": content}
    answer = server.http.post("/v1/chat/completions", json=gpt("gpt-4o", user(part)))
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_torn_line_costs_only_its_own_record(server):
    Sdks(server).send(claude())
    server.log.write_bytes(server.log.read_bytes() + b'{"timestamp": "2027-01-')
    Sdks(server).send(claude())
    log = parse_log(server.log.read_text())
    assert ([request.line for request in log.requests], len(log.broken)) == ([1, 3], 1)


@posix
def test_an_existing_log_is_made_private_and_keeps_its_lines(server, tmp_path):
    other = tmp_path / "other.jsonl"
    other.write_text("{}\n")
    other.chmod(0o644)
    Reporter(print, other)
    server.log.chmod(0o644)  # as when a log is rotated under a running server
    Sdks(server).send(claude())
    assert (other.read_text(), other.stat().st_mode & 0o77) == ("{}\n", 0)
    assert server.log.stat().st_mode & 0o77 == 0


@contextmanager
def command(log, *options):
    arguments = ["-m", "minitransformer", "serve", "--model", "tiny", "--port", "0", "--log", log]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, *arguments, "--store-mb", "8", *options], **pipes
    ) as process:
        try:
            yield process, re.search(r"http://127.0.0.1:\d+", process.stdout.readline())[0]
        finally:
            process.kill()


@posix
@pytest.mark.slow
def test_the_command_logs_without_keys_and_says_that_it_stopped_a_stream(tmp_path):
    log, cached = tmp_path / "log.jsonl", claude(system=[text("A fixed text. " * 80, "5m")])
    with command(log, "--time-scale", "10000") as (process, url):
        client = anthropic.Anthropic(base_url=url, api_key="sk-secret", max_retries=0)
        client.messages.create(**cached)
        time.sleep(0.05)  # over eight of its minutes
        assert client.messages.create(**cached).usage.cache_read_input_tokens == 0
        stream = client.messages.create(**claude(user("y" * 30), max_tokens=30_000), stream=True)
        next(stream)
        process.send_signal(signal.SIGTERM)
        with pytest.raises(anthropic.APIStatusError, match="the server stopped"):
            list(stream)
        output, errors = process.communicate(timeout=60)
    assert "Traceback" not in errors
    assert "written 1,128" in output
    assert "plain 49  the server stopped" in output
    first, _, _ = map(json.loads, log.read_text().splitlines())
    assert (first["version"], first["request"]) == (1, cached)
    assert "sk-secret" not in log.read_text()
    assert log.stat().st_mode & 0o077 == 0


@pytest.mark.slow
@posix
def test_the_command_outlives_its_console_and_stops_cleanly_on_ctrl_c(tmp_path):
    log = tmp_path / "log.jsonl"
    with command(log) as (process, url):
        process.stdout.close()  # as `| head -1` does
        for _ in range(2):
            assert httpx2.post(f"{url}/v1/messages", json=claude(), timeout=60).status_code == 200
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), "Traceback" in process.stderr.read()) == (0, False)
    assert len(log.read_text().splitlines()) == 2
