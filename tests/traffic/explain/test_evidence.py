"""`explain` believes the reported usage, bills all of it, and says what it cannot know."""

import base64
import io
from decimal import Decimal

import pytest
from PIL import Image

from minitransformer.traffic.explain.as_json import as_json
from minitransformer.traffic.explain.text import as_text
from tests.serving import SONNET, claude, gpt, response_to, text, user
from tests.traffic.explain.logs import (
    MARKER,
    RULES,
    asking,
    explained,
    paid,
    prose,
    question,
    retrieving,
    stamped,
    turns,
)

SYSTEM = 3000  # tokens: far denser than an estimate would have it


def picture(seed, size=(1092, 1092), kind="PNG"):
    Image.new("L", size, seed).save(file := io.BytesIO(), kind)
    return {
        "type": "image",
        "source": {"type": "base64", "data": base64.b64encode(file.getvalue()).decode()},
    }


def linked(seed):
    return {"type": "image", "source": {"type": "url", "url": f"https://example.invalid/{seed}"}}


def only_finding(report):
    (finding,) = report.findings
    return finding.cause, pytest.approx(float(finding.saving_usd), rel=0.02)


def test_a_reported_hit_cancels_a_predicted_miss():
    bodies = [asking(n, system=[text(stamped(n), "5m")]) for n in range(5)]
    hits = (
        paid(n, body, SYSTEM * (n > 0), SYSTEM * (n == 0), 500) for n, body in enumerate(bodies)
    )
    assert explained(*hits).findings == []


def test_reported_writes_give_the_size_of_the_prefix():
    bodies = [asking(n, system=[text(stamped(n), "5m")]) for n in range(5)]
    report = explained(*(paid(n, body, 0, SYSTEM, 900) for n, body in enumerate(bodies)))
    assert only_finding(report) == ("changed_prefix", 4 * SYSTEM * (3.75 - 0.3) / 1e6)


def test_a_fan_out_that_outlasts_the_assumed_wait_is_one_finding():
    report = explained(*(paid(n, asking(n), 0, SYSTEM, 20, gap=0.2) for n in range(15)))
    assert only_finding(report) == ("parallel", 14 * SYSTEM * (3.75 - 0.3) / 1e6)


def test_a_picture_of_unknown_size_takes_what_the_text_leaves():
    def report(system, read, written, plain):
        bodies = [claude(user(linked(n), text("Describe it")), system=system) for n in range(5)]
        return explained(
            *(
                paid(n, each, read * (n > 0), written * (n == 0), plain)
                for n, each in enumerate(bodies)
            )
        )

    assert report([text(RULES, "5m")], 1290, 1290, 1600).findings == []
    assert only_finding(report(RULES, 0, 0, 2890)) == ("no_marker", 1290 * (4 * 2.7 - 0.75) / 1e6)


def test_someone_who_must_prune_is_told_to_do_it_seldom():
    def body(n):
        looks = [
            message
            for turn in range(n)
            for message in (
                {"role": "assistant", "content": f"Look {turn}"},
                user(picture(turn) if turn >= n - 2 else text("(removed)")),
            )
        ]
        return claude(user("Check"), *looks, system=[text(RULES, "5m")], **MARKER)

    usage = [(0, 1300), (1300, 1600), (2900, 1600), (1300, 3210), (1300, 3220), (1300, 3230)]
    report = explained(*(paid(n, body(n), *usage[n]) for n in range(6)))
    saving = (9660 - 3 * 1600) * 3.75 - (4500 + 6100 + 7700 - 3 * 1300) * 0.3
    assert only_finding(report) == ("changed_prefix", saving / 1e6)
    assert "prune only once in 10 turns" in report.findings[0].fix


def test_pruning_that_is_cheaper_than_its_fix_is_left_alone():
    def body(n):
        *earlier, last = turns(n)
        return gpt(
            "gpt-4o", user(RULES), *earlier, user(prose(f"context {n}", 400) + last["content"])
        )

    report = explained(*({"request": body(n)} for n in range(12)))
    assert report.findings == []
    assert "changed_prefix at messages[1].content, first at line 2: no fix" in as_text(report)


@pytest.mark.parametrize("corpus", [8, 30, 2000])
def test_chunks_that_recur_by_chance_are_not_fixed_text(corpus):
    def advice(ttl):
        report = explained(*(retrieving(n, ttl, corpus) for n in range(30)))
        return [each.fix.split(". ")[-1] for each in report.findings]

    assert (advice(None), advice("5m")) == (
        [],
        ["Drop the marker on the text that is new each time."],
    )


def test_a_timestamps_fix_leaves_a_sliding_window_alone():
    bodies = [claude(*turns(n + 2)[2 * n :], system=stamped(n), **MARKER) for n in range(8)]
    (finding,) = explained(*bodies).findings
    for body, fixed in zip(bodies, finding.requests_after_fix(), strict=True):
        assert fixed.envelope.body["messages"][:4] == body["messages"][:4]
    assert finding.saving_usd > 0


def test_dense_questions_do_not_make_openais_hits_look_short():
    def record(n):
        usage = {"prompt_tokens": 6300, "prompt_tokens_details": {"cached_tokens": 1280 * (n > 0)}}
        body = gpt("gpt-4o", {"role": "system", "content": RULES}, user(prose(n, 200)))
        return {"timestamp": 20 * n, "request": body, "response": {"usage": usage}}

    assert explained(*map(record, range(6))).findings == []


def test_history_that_the_provider_holds_is_not_blamed():
    def record(n):
        body = response_to("gpt-5.6", prose(n, 9), instructions=RULES, previous_response_id=f"r{n}")
        details = {"cached_tokens": 2000 + 500 * n, "cache_write_tokens": 500}
        return paid(n, body, plain=2503 + 500 * n, input_tokens_details=details)

    assert explained(*map(record, range(6))).findings == []


def test_thinking_that_the_provider_drops_is_not_blamed():
    def body(n):
        thought = {"type": "thinking", "thinking": prose(1, 30), "signature": "s"}
        call = {"role": "assistant", "content": [thought, {"type": "tool_use", "id": "t"}]}
        loop = [
            user("Go"),
            call,
            user({"type": "tool_result", "tool_use_id": "t", "content": "ok"}),
        ]
        return claude(
            *loop, *turns(n)[1:], model="claude-sonnet-4-5", system=[text(RULES, "5m")], **MARKER
        )

    assert explained(*({"request": body(n)} for n in range(3))).findings == []


@pytest.mark.parametrize(
    ("model", "size", "kind", "tokens"),
    [
        (SONNET, (1092, 1092), "PNG", 1590),
        (SONNET, (200, 200), "JPEG", 53),
        (SONNET, (4000, 3000), "WEBP", 1600),
        ("gpt-4o", (1024, 1024), "PNG", 765),
        ("gpt-4o", (2048, 4096), "GIF", 1105),
    ],
)
def test_a_picture_counts_by_its_dimensions(model, size, kind, tokens):
    part = picture(0, size, kind)
    if model != SONNET:
        part = {
            "type": "image_url",
            "image_url": {"url": f"data:image/x;base64,{part['source']['data']}"},
        }
    assert explained({"model": model, "messages": [user(part)]}).usages[0].prompt == tokens + 6


@pytest.mark.parametrize(
    "body",
    [
        claude(user(linked(0))),
        claude(user({"type": "document", "source": {"type": "file", "file_id": "f"}})),
        claude(tools=[{"type": "web_search_20250305", "name": "web_search"}]),
        response_to("gpt-5", "And?", previous_response_id="r"),
    ],
)
def test_a_size_that_cannot_be_known_gets_no_dollar_figure(body):
    report = explained(body)
    assert (as_json(report)["usd"], "$" in as_text(report)) == (None, False)
    assert "it has no usage, and" in as_json(report)["not_priced"][0]["reason"]


RUN = {"input_tokens": 100_000, "output_tokens": 1000}
OPUS = "claude-opus-4-8"


@pytest.mark.parametrize(
    ("model", "response", "usd"),
    [
        (SONNET, {"usage": RUN}, "0.315"),
        (SONNET, {"usage": {name: float(n) for name, n in RUN.items()}}, "0.315"),
        (SONNET, {"usage": RUN | {"iterations": [RUN | {"type": "compaction"}, RUN]}}, "0.63"),
        (SONNET, {"usage": RUN | {"iterations": [RUN, RUN | {"model": OPUS}]}}, "0.84"),
        ("claude-sonnet-4-5", {"usage": RUN | {"iterations": [RUN] * 3}}, "0.945"),  # none is long
        (SONNET, {"usage": RUN | {"service_tier": "batch"}}, "0.1575"),
        (SONNET, {"usage": RUN | {"inference_geo": "us"}}, "0.3465"),
        (SONNET, {"usage": RUN | {"server_tool_use": {"web_search_requests": 3}}}, "0.345"),
        (OPUS, {"usage": RUN | {"speed": "fast"}}, "1.05"),
        (SONNET, {"usage": RUN | {"service_tier": "priority"}}, None),
        ("gpt-5.4", {"usage": {"prompt_tokens": 100_000}, "service_tier": "flex"}, "0.125"),
        ("gpt-5.4", {"usage": {"prompt_tokens": 100_000}, "service_tier": "priority"}, "0.5"),
        (
            "gpt-5.4",
            {"usage": {"prompt_tokens": 0}, "output": [{"type": "web_search_call"}]},
            "0.01",
        ),
        (f"us.anthropic.{SONNET}-v1:0", {"usage": RUN}, "0.3465"),
        ("claude-sonnet-4-5@20250929", {"usage": RUN}, "0.315"),
        ("anthropic/claude-sonnet-4.6", {"usage": {"prompt_tokens": 9, "cost": 0.5}}, "0.5"),
        ("other/model", {"usage": {"prompt_tokens": 9, "cost": 0.5}}, "0.5"),
        ("gpt-4-turbo", {"usage": {"prompt_tokens": 100_000}}, "1"),
        ("claude-sonnet-4-66", {"usage": RUN}, None),
    ],
)
def test_the_bill_has_everything_that_the_usage_reports(model, response, usd):
    report = explained(
        {"request": {"model": model, "messages": [question(0)]}, "response": response}
    )
    assert (report.usd, report.log.broken) == (usd and Decimal(usd), [])


def test_a_model_with_no_rules_is_counted_and_not_diagnosed():
    report = explained(paid(0, asking(0), 0, 1300), paid(1, asking(1, model="claude-9"), 700))
    assert (as_json(report)["read_tokens"], report.usd) == (700, Decimal("0.004884"))
    assert [each["lines"] for each in as_json(report)["not_diagnosed"]] == [[2]]
    assert "for the 1 that can be priced" in as_text(report)


def test_an_absurd_count_is_a_broken_line():
    absurd = {
        "request": gpt("gpt-4o", user(RULES)),
        "response": {"usage": {"prompt_tokens": 10**11}},
    }
    assert [line for line, _ in explained(asking(0), absurd).log.broken] == [2]


def test_one_missing_time_does_not_turn_expiries_into_hits():
    timed = ({"timestamp": 1200 * n, "request": asking(n)} for n in range(9))
    report = explained(*timed, {"request": asking(9)})
    assert (report.read_share, [each.cause for each in report.findings]) == (0, ["expired"])


def test_a_miss_after_hours_on_openai_has_expired_and_is_promised_nothing():
    def record(n):
        usage = {"prompt_tokens": 1300, "prompt_tokens_details": {"cached_tokens": 0}}
        return {
            "timestamp": 7200 * n,
            "request": gpt("gpt-5", user(RULES)),
            "response": {"usage": usage},
        }

    report = explained(*map(record, range(4)))
    assert (report.findings, [each.cause for each in report.other_losses]) == ([], ["expired"])


def test_two_agents_with_like_rules_are_not_taken_to_be_meant():
    def causes(count):
        systems = ([text(f"Agent {n % 2}. {RULES}", "5m")] for n in range(count))
        report = explained(*(asking(n, system=each) for n, each in enumerate(systems)))
        return [
            [each.cause for each in losses] for losses in (report.findings, report.other_losses)
        ]

    assert causes(8) == causes(800) == [["changed_prefix"], []]
