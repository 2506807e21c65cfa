"""`recording_client`, under the official SDKs, against the local server and against mocks."""

import asyncio
import base64
import gzip
import json
import threading

import anthropic
import httpx2
import openai
import pytest

import minitransformer as mt
from minitransformer.traffic import recorded
from minitransformer.traffic.explain.log import parse_log
from tests.helpers import python
from tests.serving import claude, gpt, response_to, start_server, text, user

LONG, KEY = "A fixed text. " * 80, "sk-not-a-real-key"
CLAUDE = claude(system=[text(LONG, "5m")])
REPLY = {"id": "m", "content": [text("A private reply")], "usage": {"input_tokens": 7}}


@pytest.fixture
def server(tmp_path):
    server = start_server(log=tmp_path / "served")
    yield server
    server.stop()


def written(path):
    for thread in threading.enumerate():
        if thread.name.endswith("(write)"):
            thread.join()
    return path.read_text()


def usages(path):
    log = parse_log(written(path))
    assert log.broken == []
    return sorted(
        (each.reported.prompt, each.reported.read, each.reported.output) for each in log.requests
    )


def mocked(path, status=200, content=REPLY):
    def answer(request):
        stream = httpx2.ByteStream(gzip.compress(json.dumps(content).encode()))
        headers = {"content-encoding": "gzip", "content-type": "application/json"}
        return httpx2.Response(status, headers=headers, stream=stream)

    client = mt.recording_client(path, transport=httpx2.MockTransport(answer))
    url = f"http://user:{KEY}@mock.invalid/{KEY}"
    return anthropic.Anthropic(api_key=KEY, base_url=url, http_client=client, max_retries=0)


@pytest.mark.parametrize("stream", [False, True])
def test_each_api_is_logged_with_the_usage_that_the_server_saw(server, tmp_path, stream):
    options = {"api_key": KEY, "http_client": mt.recording_client(tmp_path / "log")}
    messages = anthropic.Anthropic(base_url=server.url, **options).messages
    client = openai.OpenAI(base_url=f"{server.url}/v1", **options)
    with_usage = {"stream_options": {"include_usage": True}} if stream else {}
    for create, body in 2 * [
        (messages.create, CLAUDE),
        (client.chat.completions.create, gpt("gpt-4o", user(LONG), **with_usage)),
        (client.responses.create, response_to("gpt-5.6", LONG)),
    ]:
        list(create(**body, stream=stream))
    messages.count_tokens(model=CLAUDE["model"], messages=CLAUDE["messages"])
    assert usages(tmp_path / "log") == usages(tmp_path / "served")
    assert sum(read > 0 for _, read, _ in usages(tmp_path / "log")) == 3
    assert all(each.envelope.wait > 0 for each in parse_log(written(tmp_path / "log")).requests)
    assert (tmp_path / "log").stat().st_mode & 0o77 == 0


def test_the_async_twin_and_a_stream_that_is_left_early(server, tmp_path):
    async def talk():
        http = mt.async_recording_client(tmp_path / "log")
        async with anthropic.AsyncAnthropic(
            base_url=server.url, api_key=KEY, http_client=http
        ) as client:
            await client.messages.create(**CLAUDE)
            async with client.messages.stream(**CLAUDE | {"max_tokens": 50}) as stream:
                await anext(stream)

    asyncio.run(talk())
    assert [read > 0 for _, read, _ in usages(tmp_path / "log")] == [False, True]


def test_no_key_and_no_reply_is_written(tmp_path):
    servers = [{"url": f"https://mcp.invalid/?token={KEY}", "authorization_token": KEY}]
    servers[0] |= dict.fromkeys(("accessToken", "clientSecret", "ourApiKey", "secret_key"), KEY)
    mocked(tmp_path / "log").messages.create(
        **CLAUDE, extra_body={"mcp_servers": servers}, extra_query={"key": KEY}
    )
    with pytest.raises(anthropic.AuthenticationError):
        mocked(tmp_path / "log", 401, {"error": {"message": f"Bad key {KEY}"}}).messages.create(
            **CLAUDE
        )
    content = written(tmp_path / "log")
    assert KEY not in content
    assert "private reply" not in content
    assert (usages(tmp_path / "log"), parse_log(content).failed) == ([(7, 0, 0)], 1)


@pytest.mark.parametrize(
    "path",
    [
        "/v1/chat/completions",
        "/openai/deployments/gpt-4o/chat/completions",
        "/model/us.anthropic.claude-sonnet-4-6/invoke",
        "/v1/projects/p/locations/l/publishers/anthropic/models/claude-sonnet-4-6:rawPredict",
    ],
)
def test_a_url_loses_its_keys_and_still_names_the_model(tmp_path, path):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json=REPLY))
    body = {"messages": [user("Hi")]} | ({"model": "gpt-4o"} if path[:5] == "/v1/c" else {})
    mt.recording_client(tmp_path / "log", transport=transport).post(
        f"https://{KEY}:{KEY}@mock.invalid/{KEY}{path}?key={KEY}#{KEY}", json=body
    )
    content = written(tmp_path / "log")
    (call,) = parse_log(content).requests
    assert KEY not in content
    assert call.prompt.model == ("gpt-4o" if "chat" in path else "claude-sonnet-4-6")


def test_links_lose_their_signatures_and_can_still_be_told_apart(tmp_path):
    links = [f"https://files.invalid/a?name={name}&signature={KEY}" for name in "aab"]
    data = "data:image/png;base64,AA/A"
    parts = [{"type": "image", "source": {"type": "url", "url": link}} for link in links]
    parts += [{"type": "image_url", "image_url": {"url": url}} for url in (links[0], data)]
    parts += [{"type": "input_file", "file_url": links[0]}]
    mocked(tmp_path / "log").messages.create(**claude(user(*parts)))
    content = written(tmp_path / "log")
    first, same, other, _, inline, _ = json.loads(content)["request"]["messages"][0]["content"]
    assert KEY not in content
    assert first == same != other
    assert inline == parts[4]


def test_a_log_that_fails_or_hangs_does_not_touch_the_call(tmp_path, monkeypatch, caplog):
    client, gate = mocked(tmp_path / "log"), threading.Event()

    def stuck(path, line):
        gate.wait()
        raise OSError("the disk is full")

    monkeypatch.setattr(recorded, "append_line", stuck)
    try:
        assert client.messages.create(**CLAUDE).usage.input_tokens == 7
    finally:
        gate.set()
    assert written(tmp_path / "log") == ""
    assert "not recorded: the disk is full" in caplog.text


def test_a_bad_path_fails_at_once_and_jax_is_not_loaded(tmp_path):
    with pytest.raises(ValueError, match="cannot keep a private log"):
        mt.recording_client(tmp_path / "no such folder" / "log")
    program = (
        "import minitransformer as mt, sys; mt.recording_client; assert 'jax' not in sys.modules"
    )
    assert python("-c", program)[0] == 0


def test_a_child_that_is_forked_while_a_line_is_being_written_records_its_own(tmp_path):
    program = """
import os, signal, sys, httpx2, minitransformer as mt
from minitransformer.traffic import private_log
transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json={}))
client = mt.recording_client(sys.argv[1], transport=transport)
private_log._one_at_a_time.acquire()
if os.fork():
    sys.exit(os.wait()[1] != 0)
signal.alarm(20)
client.post("http://mock.invalid/v1/messages", json={"from": "the child"})
"""
    assert python("-c", program, str(tmp_path / "log"))[0] == 0
    assert "the child" in (tmp_path / "log").read_text()


def test_a_stream_from_bedrock_is_logged(tmp_path):
    events = [{"message": REPLY}, {"delta": {}, "usage": {"output_tokens": 5}}]
    payloads = (base64.b64encode(json.dumps(event).encode()) for event in events)
    frames = b"".join(
        b'\0\0\1\xff:event-type\7chunk{"bytes":"%s","p":"a"}\x9c\n' % p for p in payloads
    )
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, stream=httpx2.ByteStream(frames))
    )
    mt.recording_client(tmp_path / "log", transport=transport).post(
        "https://mock.invalid/model/us.anthropic.claude-sonnet-4-6/invoke-with-response-stream",
        json={"anthropic_version": "bedrock-2023-05-31", "messages": [user("Hi")]},
    )
    assert usages(tmp_path / "log") == [(7, 0, 5)]
    assert "private reply" not in written(tmp_path / "log")


def test_a_call_in_the_background_gets_its_usage_when_it_is_fetched(tmp_path):
    usage = {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 0}, "output_tokens": 4}
    replies = iter([{"id": "r", "usage": None}] * 2 + [{"id": "r", "usage": usage}] * 2)
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=next(replies)))
    client = mt.recording_client(tmp_path / "log", transport=transport)
    client.post(
        "https://mock.invalid/v1/responses", json=response_to("gpt-5", "Hi", background=True)
    )
    for _ in range(3):
        written(tmp_path / "log")
        client.get("https://mock.invalid/v1/responses/r")
    assert usages(tmp_path / "log") == [(9, 0, 4)]
