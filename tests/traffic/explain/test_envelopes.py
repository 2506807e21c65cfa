"""The same traffic, as each tool logs it, gets the same answer."""

import json

import pytest

from tests.serving import SONNET, claude, gpt, text, user
from tests.traffic.explain.logs import MARKER, RULES, START, asking, explained, paid, question


def ours(n):
    return paid(n, asking(n), 0, 1300, gap=1200)


def in_openais_format(n, model):
    usage = {"prompt_tokens": 1303, "prompt_tokens_details": {"cache_write_tokens": 1300}}
    messages = [{"role": "system", "content": [text(RULES, "5m")]}, question(n)]
    return ours(n) | {
        "request": {"model": model, "messages": messages},
        "response": {"usage": usage},
    }


def litellm(n, **changes):
    request = in_openais_format(n, SONNET)["request"]
    response = {"usage": {"prompt_tokens": 1303, "cache_creation_input_tokens": 1300}}
    fields = {"call_type": "acompletion", "status": "success", "model_parameters": {}}
    return request | fields | {"startTime": START + 1200 * n, "response": response} | changes


def capture(n, spell_request=dict, spell_response=dict):
    record = ours(n)
    request = {"timestamp": record["timestamp"], "body": spell_request(record["request"])}
    return {
        "request": request,
        "response": {"status_code": 200, "body": spell_response(record["response"])},
    }


def streamed(response):
    events = [{"message": response}, {"usage": {"input_tokens": None, "output_tokens": 0}}]
    return "".join(f"event: e\r\ndata: {json.dumps(event)}\r\n\r\n" for event in events)


def on_vertex(n):
    body = asking(n, model=None) | {"anthropic_version": "vertex-2023-10-16"}
    del body["model"]
    return ours(n) | {
        "request": body,
        "url": f"https://v.invalid/models/{SONNET}@default:rawPredict",
    }


LOGS = {
    "OpenRouter": lambda n: in_openais_format(n, "anthropic/claude-sonnet-4.6"),
    "LiteLLM": litellm,
    "a capture": capture,
    "a capture of text": lambda n: capture(n, json.dumps, json.dumps),
    "a capture of a stream": lambda n: capture(n, dict, streamed),
    "Bedrock": lambda n: ours(n) | {"request": asking(n, model=f"global.anthropic.{SONNET}-v1:0")},
    "Vertex": on_vertex,
    "an alias": lambda n: ours(n) | {"request": asking(n, model="our-deployment")},
}


@pytest.mark.parametrize("name", LOGS)
def test_every_envelope_gives_the_same_bill_and_finding(name):
    def summary(make):
        report = explained(*map(make, range(4)), aliases={"our-deployment": SONNET})
        return (
            report.usd,
            report.log.broken,
            [(each.cause, each.saving_usd) for each in report.findings],
        )

    assert summary(LOGS[name]) == summary(ours)
    assert summary(ours)[2][0][0] == "expired"


def test_what_no_provider_billed_is_left_out():
    refused = capture(1) | {"response": {"status_code": 429, "body": {}}}
    log = explained(ours(0), refused, litellm(2, status="failure"), litellm(3, cache_hit=True)).log
    assert (len(log.requests), log.failed) == (1, 3)


def test_pictures_that_litellm_cut_short_are_not_taken_to_be_the_same():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo"}}
    messages = [user(picture, text(RULES) | MARKER)]
    assert (
        explained(*(litellm(n, messages=messages, startTime=20 * n) for n in range(4))).findings
        == []
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"modelId": "m", "messages": [user({"text": "Hi"})]}, "Bedrock's Converse"),
        ({"model": "gemini", "contents": []}, "Gemini"),
        ({"traceId": "t", "input": [user("Hi")], "model": "gpt-4o"}, "tracing tool"),
        (litellm(0, call_type="embedding"), "embedding"),
        (ours(0) | {"response": {"usage": {"inputTokens": 5}}}, "neither input_tokens nor"),
        (ours(0) | {"recorder": "minitransformer", "version": 2}, "upgrade"),
        (claude(model="gpt-4o", system="Hi"), "Anthropic's format"),
        (gpt("gpt-4o", user("Hi")) | {"response": {"id": ["a"]}}, "response.id"),
    ],
)
def test_what_would_be_half_read_is_refused_by_name(record, message):
    with pytest.raises(ValueError, match=message):
        explained(record)
