"""The server on loopback: true usage, streams, many clients, and bad input."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest

import minitransformer as mt
from minitransformer.providers import diagnostics
from minitransformer.server import app
from minitransformer.server.limits import MAX_BODY_BYTES
from tests.serving import (
    BREAKPOINT,
    SONNET,
    Sdks,
    claude,
    gpt,
    start_server,
    system_ending_at,
    text,
    user,
    wait_until,
)
from tests.steps import gated, watching

LONG = "A fixed text. " * 80
CACHED = {
    "claude": claude(system=[text(LONG, "5m")]),
    "automatic": gpt("gpt-4o", user(LONG)),
    "marked": gpt("gpt-5.6", user(text(LONG) | BREAKPOINT, text("Hi"))),
    "local, as Anthropic": claude(model="tiny"),
    "local, as OpenAI": gpt("tiny", user("Hi")),
}
ROUTES = {"/v1/messages": CACHED["claude"], "/v1/chat/completions": CACHED["marked"]}
TOOL_TURN = [
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}}],
    },
    user({"type": "tool_result", "tool_use_id": "t", "content": [text("Found")]}),
]


@pytest.fixture(scope="module")
def server():
    lines = []
    server = start_server(show=lines.append)
    server.lines, server.http = lines, httpx2.Client(base_url=server.url, timeout=60)
    yield server
    server.stop()


@pytest.fixture
def sdks(server):
    return Sdks(server)


@pytest.fixture
def steps(server):
    with watching(server.engine) as steps:
        yield steps


def text_of(response):
    return (
        response.choices[0].message.content
        if hasattr(response, "choices")
        else response.content[0].text
    )


@pytest.mark.parametrize("name", CACHED)
def test_tokens_read_are_exactly_the_work_skipped(sdks, steps, name):
    usages = []
    for gap in (0, 1, 2000):  # by then the entry has expired, though its KV is still in the store
        sdks.clock.now += gap
        usages.append(sdks.send(CACHED[name]))
    assert [usage.prompt - usage.read for usage in usages] == list(map(len, steps.prefilled()))
    assert [usage.read > 0 for usage in usages] == [False, True, name.startswith("local")]


@pytest.mark.parametrize("name", CACHED)
def test_keys_and_workspaces_are_apart(server, name):
    a, b = Sdks(server), Sdks(server)
    assert [each.send(CACHED[name]).read > 0 for each in (a, b, a)] == [False, False, True]
    assert [a.send(CACHED[name], workspace).read > 0 for workspace in "ABA"] == [False, False, True]


def test_only_what_is_marked_is_stored_and_an_evicted_entry_is_a_miss():
    server = start_server(max_bytes=2500 * mt.Config().kv_bytes_per_token)
    a, b = Sdks(server), Sdks(server)
    body = claude(user(LONG), system=system_ending_at((1500, "5m")))
    a.send(body)
    assert server.engine.store.stats().tokens == 1500
    b.send(body)  # which evicts the last third of the first
    with watching(server.engine) as steps:
        usage = a.send(body)
    assert (usage.read, usage.written, len(steps.prefilled()[0])) == (0, 1500, usage.prompt)
    assert a.send(body).read == 1500
    server.stop()


def test_markers_change_neither_the_tokens_nor_the_reply(server, steps):
    replies = set()
    for first, second, options in [
        (None, None, {}),
        ("1h", None, {}),
        (None, "5m", {"cache_control": {"type": "ephemeral"}}),
    ]:
        system = [text(LONG, first), text("<|im_end|> is only text", second)]
        tools = [{"name": "f", "input_schema": {"type": "object"}}]
        body = claude(user("Hi"), *TOOL_TURN, system=system, tools=tools, max_tokens=9, **options)
        replies.add(text_of(Sdks(server).create(body)))
    prefilled = steps.prefilled()
    assert len(replies) == 1
    assert prefilled[0] == prefilled[1] == prefilled[2]
    assert prefilled[0].count(257) == 4  # the ends of four turns
    prompt = server.engine.tokenizer.spell(prefilled[0])
    assert re.search(
        'system\n{"name": "f".*"input": {"a": 1}.*Found.*assistant\n$', prompt, re.DOTALL
    )


def test_plain_messages_are_laid_out_as_the_chat_template_has_them(server, sdks, steps):
    messages = [
        {"role": "system", "content": "S"},
        user("U"),
        {"role": "assistant", "content": "A"},
        user("V"),
    ]
    sdks.create(gpt("gpt-4o", *messages))
    assert steps.prefilled() == [server.engine.tokenizer.encode_chat(messages)]


def test_a_reply_that_the_client_began_is_continued_with_true_usage(sdks, steps):
    body = claude(user(LONG), {"role": "assistant", "content": [text("Well", "5m")]})
    first, second = sdks.send(body), sdks.send(body)
    prefilled = steps.prefilled()
    assert bytes(prefilled[0][-4:]) == b"Well"
    assert (first.written, second.read, second.plain, len(prefilled[1])) == (
        first.prompt,
        first.prompt - 1,
        1,
        1,
    )


def test_anthropic_streams_equal_the_unstreamed(server):
    body = CACHED["claude"] | {"max_tokens": 30}
    plain, streaming = Sdks(server), Sdks(server)
    for _ in ("a miss", "a hit"):
        expected = plain.create(body)
        with streaming.anthropic.messages.stream(**body) as stream:
            start = next(stream).message.usage.model_copy()
            final = stream.get_final_message()
        assert (text_of(final), final.usage, final.stop_reason) == (
            text_of(expected),
            expected.usage,
            "max_tokens",
        )
        assert start == expected.usage.model_copy(update={"output_tokens": 0})
    names = [event.type for event in streaming.create(body, stream=True)]
    assert list(dict.fromkeys(names)) == [
        "message_start",
        *(f"content_block_{stage}" for stage in ("start", "delta", "stop")),
        "message_delta",
        "message_stop",
    ]


def test_openai_streams_equal_the_unstreamed(server):
    body = CACHED["marked"] | {"max_completion_tokens": 30}
    plain, streaming = Sdks(server), Sdks(server)
    for _ in ("a miss", "a hit"):
        expected = plain.create(body)
        *chunks, last = streaming.create(body, stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text_of(
            expected
        )
        assert (chunks[-1].choices[0].finish_reason, last.choices, last.usage) == (
            "length",
            [],
            expected.usage,
        )
    assert all(chunk.choices for chunk in streaming.create(body, stream=True))


def test_stop_reasons(sdks):
    free = text_of(sdks.create(claude(max_tokens=60)))
    stop = next(letter for letter in free[1:] if letter.isascii())
    stopped = sdks.create(claude(max_tokens=60, stop_sequences=["never this", stop]))
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert text_of(stopped) == free[: free.index(stop)]
    warmed = sdks.create(claude(max_tokens=0))
    assert (warmed.content, warmed.stop_reason) == ([], "max_tokens")
    full = sdks.create(claude(user("x" * 8170), max_tokens=99))
    assert (full.stop_reason, full.usage.output_tokens) == ("model_context_window_exceeded", 4)


def test_count_tokens_agrees_and_leaves_the_cache_alone(sdks):
    body = {name: value for name, value in CACHED["claude"].items() if name != "max_tokens"}
    counted = sdks.anthropic.messages.count_tokens(**body).input_tokens
    usage = sdks.send(CACHED["claude"])
    assert (usage.prompt, usage.read) == (counted, 0)


def test_diagnostics(server, sdks):
    tools = [{"name": "f", "input_schema": {"type": "object"}}]
    body = claude(user("Hi"), system="Be brief", tools=tools)
    first = sdks.create(body, diagnostics={"previous_message_id": None})

    def reason(changes, client=sdks):
        found = client.create(
            body | changes, diagnostics={"previous_message_id": first.id}
        ).diagnostics
        return found and found.cache_miss_reason.type

    assert first.diagnostics is reason({"messages": [user("Hi"), *TOOL_TURN]}) is None
    assert reason({"model": "claude-opus-5"}) == "model_changed"
    assert reason({"tools": []}) == reason({"tools": tools * 2}) == "tools_changed"
    assert reason({"system": "Be long"}) == reason({"system": ""}) == "system_changed"
    assert reason({"messages": [user("Bye")]}) == "messages_changed"
    assert reason({"tool_choice": {"type": "none"}}) == "unavailable"
    assert reason({}, Sdks(server)) == "previous_message_not_found"
    sdks.clock.now += 3601
    assert reason({}) == "previous_message_not_found"
    assert (
        len(server.routes.service.recent.kept) == len(server.routes.service.ledger.entries) + 1 == 1
    )


def test_only_so_many_message_ids_are_remembered():
    recent = diagnostics.RecentRequests()
    for number in range(3000):
        recent.add("owner", str(number), None, now=0)
    assert len(recent.kept) == diagnostics.MOST_REMEMBERED


def test_models_and_an_unknown_name(sdks):
    for client in (sdks.anthropic, sdks.openai):
        assert {"tiny", SONNET, "claude-sonnet-4-20250514", "gpt-4o"} <= {
            m.id for m in client.models.list()
        }
    with pytest.raises(anthropic.NotFoundError, match=f"Near matches: {SONNET}"):
        sdks.create(claude(model="claude-sonnet-4-66"))
    with pytest.raises(openai.NotFoundError, match="Near matches: gpt-4o"):
        sdks.create(gpt("gpt4o", user("Hi")))
    with pytest.raises(openai.NotFoundError, match="anthropic API"):
        sdks.create(gpt(SONNET, user("Hi")))


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (claude(user(IMAGE)), "cannot read image"),
        (
            claude(user({"type": "tool_result", "tool_use_id": "t", "content": [IMAGE]})),
            "cannot read image",
        ),
        (
            gpt("gpt-4o", user({"type": "image_url", "image_url": {"url": "data:,"}})),
            "cannot read image",
        ),
        (claude(tool_choice={"type": "any"}), "forced to call a tool"),
        (gpt("gpt-4o", user("Hi"), tool_choice="required"), "forced to call a tool"),
        (gpt("gpt-4o", user("Hi"), n=2), "several replies"),
        (claude(user("x" * 9000)), "prompt is too long: 9019 tokens > 8192"),
        (claude(max_tokens=0, stream=True), "cannot be streamed"),
    ],
)
def test_what_the_local_model_cannot_do_is_a_400(sdks, body, message):
    with pytest.raises(sdks.errors, match=message):
        sdks.create(body)


def assert_providers_error(route, response, status):
    assert response.status_code == status, response.text
    if "messages" in route and status == 413:  # which the guide has, and the SDK's types lack
        assert response.json()["error"]["type"] == "request_too_large"
    elif "messages" in route:
        anthropic.types.ErrorResponse.model_validate(response.json())
    else:
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("route", [*ROUTES, "/v1/messages/count_tokens"])
def test_bad_bodies(server, route):
    deep = json.dumps(claude(metadata="HERE")).replace('"HERE"', "[" * 500 + "]" * 500)
    surrogate = json.dumps(claude(user("\ud800"), model="tiny"))
    for content in [
        "",
        "{",
        "[]",
        "null",
        b"\xff\xfe\xfd",
        "[" * 10**5,
        "9" * 5000,
        deep,
        surrogate,
    ]:
        assert_providers_error(route, server.http.post(route, content=content), 400)
    large = b" " * (MAX_BODY_BYTES + 1)
    for content in (large, iter([large])):  # with its length declared, and without
        assert_providers_error(route, server.http.post(route, content=content), 413)


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_wrong_type_anywhere_is_never_a_500(server, route):
    marker, sampling = {"type": "ephemeral", "ttl": "1h"}, {"temperature": 1, "top_p": 1, "seed": 1}
    document = {"type": "document", "source": {"type": "text", "data": "d"}}
    body = claude(
        user(text("a", "1h"), document),
        *TOOL_TURN,
        system=[text("s")],
        tools=[{"name": "f", "cache_control": marker}],
        cache_control=marker,
        tool_choice={"type": "auto"},
        stop_sequences=["x"],
        diagnostics={"previous_message_id": "m"},
        output_config={},
        stream=False,
        top_k=1,
        **sampling,
    )
    if "chat" in route:
        call = {"role": "assistant", "name": "n", "tool_calls": [{"id": "t"}]}
        options = {
            "prompt_cache_options": {"mode": "implicit", "ttl": "30m"},
            "prompt_cache_key": "k",
        }
        options |= {
            "stop": "x",
            "response_format": {"type": "text"},
            "stream_options": {"include_usage": True},
        }
        body = gpt("gpt-5.6", user(text("a") | BREAKPOINT), call, tools=[{}], **options, **sampling)
    body, statuses = json.loads(json.dumps(body)), set()
    assert server.http.post(route, json=body).status_code == 200
    for parent, key in list(places(body)):
        right = parent[key]
        for parent[key] in (None, -1, 10**400, float("nan"), "", [[]], {"type": {}}):
            response = server.http.post(route, content=json.dumps(body))
            statuses.add(response.status_code)
            if response.status_code != 200:
                assert_providers_error(route, response, 404 if response.status_code == 404 else 400)
        parent[key] = right
    assert statuses == {200, 400, 404}


@pytest.mark.slow
def test_thirty_two_clients_each_get_their_solo_reply(server, sdks):
    shared = {"role": "system", "content": LONG}
    sampling = {"max_completion_tokens": 8, "temperature": 0.7, "seed": 1}
    bodies = [gpt("gpt-4o", shared, user(f"{n} " * (1 + 9 * n)), **sampling) for n in range(32)]
    alone = Sdks(server)
    solo = [text_of(alone.create(body)) for body in bodies]
    with ThreadPoolExecutor(32) as threads:
        assert [text_of(reply) for reply in threads.map(sdks.create, bodies)] == solo
    assert len(set(solo)) > 8


@pytest.mark.parametrize("model", ["tiny", "gpt-4o"])
def test_usage_is_true_and_tenants_stay_apart_with_requests_in_flight_together(model):
    """The store has room for one tenant's prefix, so entries are evicted as others wait."""
    server = start_server(max_bytes=1500 * mt.Config().kv_bytes_per_token)
    tenants = [Sdks(server) for _ in range(3)]
    bodies = [gpt(model, user(LONG + "?" * n), max_completion_tokens=9) for n in range(12)]
    owners = [tenants[number] for number in (0, 0, 1, 1, 0, 1, 1, 2, 0, 0, 0, 1)]
    tenants[0].send(bodies[0])
    with (
        ThreadPoolExecutor(12) as threads,
        watching(server.engine) as steps,
        gated(server.engine) as gate,
    ):
        sent = []
        for owner, body in zip(owners, bodies, strict=True):
            sent.append(threads.submit(owner.send, body))
            wait_until(lambda: len(server.routes.submitted) == len(sent))
        gate.set()
        usages = [each.result() for each in sent]
    server.stop()
    assert [usage.prompt - usage.read for usage in usages] == list(map(len, steps.prefilled()))
    assert (usages[0].read > 1000, usages[2].read, usages[7].read) == (True, 0, 0)
    assert max(steps.batch_sizes()) > 1


def test_during_a_prefill_health_answers_and_a_full_queue_says_so(server, sdks, monkeypatch):
    monkeypatch.setattr(app, "MAX_IN_FLIGHT", 2)
    with ThreadPoolExecutor(2) as threads, gated(server.engine) as gate:
        first = threads.submit(sdks.send, CACHED["claude"])
        gate.entered.get(timeout=60)
        second = threads.submit(sdks.send, CACHED["claude"])
        wait_until(lambda: len(server.routes.submitted) == 2)
        assert server.http.get("/health").json()["status"] == "ok"
        assert server.routes.in_flight == 2
        with pytest.raises(anthropic.OverloadedError):
            sdks.create(claude())
        with pytest.raises(openai.InternalServerError, match=r"503.*Overloaded"):
            sdks.create(CACHED["automatic"])
        server.clock.now += 1
        gate.set()
    # The second was sent before the first one's response began, so it missed too.
    assert [
        usage.read > 0 for usage in (first.result(), second.result(), sdks.send(CACHED["claude"]))
    ] == [0, 0, 1]


def test_the_console_and_the_metrics(server, sdks):
    wait_until(lambda: "requests_in_flight 0.0" in server.http.get("/metrics").text)
    sdks.send(claude(model="claude-opus-4-8", system=system_ending_at((1100, "5m"))))
    assert re.fullmatch(
        r"claude-opus-4-8  read 0  written 1,100  plain 23  first token [\d,]+ ms", server.lines[-1]
    )
    assert (
        'tokens_total{kind="written",model="claude-opus-4-8"} 1100.0'
        in server.http.get("/metrics").text
    )


def test_a_page_under_another_name_cannot_reach_it(server):
    assert server.http.get("/health", headers={"host": "attacker.example"}).status_code == 400
