"""What `explain` does not understand is named in the first lines and gets no verdict."""

import json
from decimal import Decimal

import pytest

from minitransformer.traffic.explain.as_json import as_json
from minitransformer.traffic.explain.text import as_text
from tests.helpers import run
from tests.serving import claude, gpt, response_to, user
from tests.traffic.explain.logs import MARKER, RULES, asking, explained, paid, prose, question
from tests.traffic.explain.test_envelopes import streamed

MISSED = paid(1, asking(1), 0, 1300)


def with_usage(n, model="deepseek-chat", **usage):
    body = gpt(model, {"role": "system", "content": RULES}, question(n))
    return {"request": body, "response": {"usage": {"prompt_tokens": 1330, **usage}}}


@pytest.mark.parametrize(
    "beside",
    [
        {"response": {"status_code": 200, "body_raw": streamed(MISSED["response"])}},
        {"response": {"events": [{"type": "message_start", "message": MISSED["response"]}]}},
        {"response": [{"message": MISSED["response"]}]},
        {"result": {"message": MISSED["response"]}},
        {"completion": json.dumps(MISSED["response"])},
        {"usage": MISSED["response"]["usage"]},
    ],
)
def test_usage_is_read_wherever_it_is(beside):
    report = explained(paid(0, asking(0), 0, 1300), {"request": asking(1), **beside})
    assert (report.estimated, report.read_share, report.counted.written) == (0, 0, 2600)


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        ({"response": {"body_base64": "H4sIAAAA"}}, "body_base64: neither JSON nor a stream"),
        ({"response": {"metrics": {"promptTokens": 5}}}, "cannot be read, with promptTokens"),
        ({"input_tokens": 5, "cache_read": 0}, "cannot be read, with input_tokens"),
    ],
)
def test_usage_that_cannot_be_read_is_not_replaced_by_an_estimate(beside, message):
    with pytest.raises(ValueError, match=message):
        explained({"request": asking(0), **beside})


@pytest.mark.parametrize(
    "counts",
    [
        {"prompt_cache_hit_tokens": 1280, "prompt_cache_miss_tokens": 50},
        {"cached_tokens": 1280},
        {"num_cached_tokens": 1280},
        {"prompt_tokens_details": {"cached_tokens": 1280}, "a_copy_of_cached": 1280},
    ],
)
def test_other_names_for_a_read(counts):
    report = explained(with_usage(0, **counts))
    assert (report.counted.read, report.doubts) == (1280, {})


@pytest.mark.parametrize(
    "counting",
    [
        {"url": "https://a.invalid/v1/messages/count_tokens?beta=true", "request": asking(0)},
        {
            "url": "https://a.invalid/v1/responses/input_tokens",
            "request": response_to("gpt-5", "a"),
        },
        {"request": asking(0), "response": {"body": {"input_tokens": 1303}}},
        {
            "request": asking(0),
            "response": {"stop_reason": "refusal", "usage": {"input_tokens": 9}},
        },
    ],
)
def test_counting_tokens_and_a_refusal_with_no_output_are_free(counting):
    report = explained(counting, MISSED)
    assert (report.usd, report.log.failed) == (explained(MISSED).usd, 1)


@pytest.mark.parametrize(("output", "usd"), [(0, "0.5125"), (1, "1.51255")])
def test_an_attempt_that_was_declined_is_free_unless_it_had_output(output, usd):
    served = {"input_tokens": 100_000, "output_tokens": 500}
    runs = [
        served | {"type": "message", "model": "claude-fable-5", "output_tokens": output},
        served | {"type": "fallback_message", "model": "claude-opus-4-8"},
    ]
    record = {
        "request": claude(model="claude-fable-5"),
        "response": {"usage": served | {"iterations": runs}},
    }
    assert explained(record).usd == Decimal(usd)


@pytest.mark.parametrize(
    ("url", "model", "factor"),
    [
        ("https://eu.api.openai.com/v1/chat/completions", "gpt-5.4", "1.1"),
        ("https://eu.api.openai.com/v1/chat/completions", "gpt-5", "1"),
        ("https://api.openai.com/v1/chat/completions", "gpt-5.4", "1"),
        ("https://us-east5-aiplatform.googleapis.com/v1", "claude-sonnet-4-5@20250929", "1.1"),
        ("https://aiplatform.googleapis.com/v1", "claude-sonnet-4-5@20250929", "1"),
    ],
)
def test_a_regional_host_costs_more(url, model, factor):
    record = with_usage(0, model)
    assert explained(record | {"url": url}).usd == explained(record).usd * Decimal(factor)


def continuing(n):
    thread = {"type": "continue", "previous_message_id": f"msg_{n - 1}"}
    return claude(user(prose(n, 30)), system=RULES, thread=thread, **MARKER)


DOUBTFUL = {
    "not understood: cacheHitCount": lambda n: with_usage(n, cacheHitCount=1280),
    "not the same as a count of 0": with_usage,
    "no count of cached tokens": lambda n: with_usage(n, "gpt-4o"),
    "most of its prompt is not in the log": lambda n: paid(n, claude(user(RULES)), 0, 9000),
    "far fewer tokens than its text": lambda n: with_usage(n, prompt_tokens=0, cached_tokens=0),
    "known for the model 'ft:gpt-4o:ours'": lambda n: with_usage(
        n, "ft:gpt-4o:ours", cached_tokens=0
    ),
    "used the cache with no marker": lambda n: paid(n, claude(user(RULES)), 0, 1000, 1300),
    "the provider holds a part": continuing,
    "missed on text that is not in the log": lambda n: paid(n, continuing(n), 1400, 5000),
    "lets the provider edit": lambda n: asking(
        n, context_management={"edits": [{"type": "clear_tool_uses_20250919"}]}
    ),
}


@pytest.mark.parametrize("reason", DOUBTFUL)
def test_a_doubt_comes_first_and_no_saving_is_promised(reason):
    report = explained(*map(DOUBTFUL[reason], range(5)))
    output = as_text(report)
    assert reason in " ".join(output.split("\n\n")[0].split())
    assert (report.findings, "No findings" in output) == ([], False)
    assert reason in as_json(report)["not_diagnosed"][0]["reason"]


@pytest.mark.slow
def test_the_checks_pass_only_on_what_was_understood():
    def codes(make):
        log = json.dumps([*map(make, range(6))]).encode()
        checks = ["--min-read-share", "0.7"], ["--fail-on-findings"]
        return [run("explain", "-", *check, stdin=log)[0] for check in checks]

    assert codes(asking) == [0, 0]
    assert codes(
        lambda n: paid(n, asking(n), 1300 * (n > 0), 1300 * (n == 0)) if n else asking(n)
    ) == [0, 0]
    assert codes(lambda n: paid(n, asking(n), 0, 1300)) == [1, 1]
    assert codes(with_usage) == [2, 2]
    assert codes(DOUBTFUL["most of its prompt is not in the log"]) == [1, 2]


@pytest.mark.parametrize(
    ("name", "records"),
    [
        ("Claude Code", [{"type": "queue-operation"}, {"parentUuid": None, "sessionId": "s"}]),
        ("Codex", [{"timestamp": 1, "type": "session_meta", "payload": {"instructions": "Hi"}}]),
        ("Helicone", [{"request_id": "r", "request_body": asking(0), "response_body": {}}]),
        ("Langfuse", [{"trace_id": "t", "input": [user("Hi")], "model_parameters": {}}]),
        ("Langfuse", [{"data": [{"sessionId": "s", "htmlPath": "/t", "input": "Hi"}], "meta": {}}]),
    ],
)
def test_other_tools_logs_are_refused_by_name(name, records):
    with pytest.raises(ValueError, match=f"in the format of (a )?{name}"):
        explained(*records)
