"""What `explain` promises of any traffic: its sums agree, and a fix gives what was said."""

import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minitransformer.providers import anthropic
from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.as_json import as_json
from minitransformer.traffic.explain.text import as_text
from tests.serving import BREAKPOINT, SONNET, text, user
from tests.traffic.explain.logs import BROKEN, RULES, START, SWAPPED_KEYS, TOOLS, explained, prose

pieces = st.sampled_from(
    [RULES[:2600], RULES[2600:], "Yes. ", "\n", "é\ud800", prose(1, 9), "x" * 3000]
)
texts = st.lists(pieces, min_size=1, max_size=3).map("".join)


@st.composite
def bodies(draw):
    model = draw(st.sampled_from([SONNET, SONNET, "gpt-4o", "gpt-5.6"]))
    marker = {SONNET: text("", "5m"), "gpt-5.6": BREAKPOINT}.get(model, {})
    blocks = st.builds(
        lambda words, extra: extra | text(words), texts, st.sampled_from([{}, {}, marker])
    )
    turns = [
        user(block) | {"role": ("user", "assistant")[number % 2]}
        for number, block in enumerate(draw(st.lists(blocks, min_size=1, max_size=3)))
    ]
    tools = draw(st.lists(st.sampled_from([*TOOLS, SWAPPED_KEYS]), max_size=3))
    if model == SONNET:
        return {
            "model": model,
            "tools": tools,
            "system": draw(st.lists(blocks, max_size=1)),
            "messages": turns,
        }
    return {"model": model, "tools": [{"function": tool} for tool in tools], "messages": turns}


gaps = st.sampled_from([0.1, 10, 400])
counts = st.builds(
    Usage,
    st.integers(0, 9000),
    st.fixed_dictionaries({300: st.integers(0, 9000)}),
    st.integers(1, 900),
    st.just(5),
)


def records(requests, gap, usages=()):
    responses = [{"usage": anthropic.usage_json(each)} if each else {} for each in usages]
    url = {True: "/v1/messages", False: "/v1/chat/completions"}
    return [
        {"timestamp": START + gap * n, "url": url[body["model"] == SONNET], "request": body}
        | {"response": responses[n] if responses else {}}
        for n, body in enumerate(requests)
    ]


def again(finding):
    return explained(
        *(
            {"timestamp": call.time, "url": call.envelope.url, "request": call.body}
            for call in finding.requests_after_fix()
        )
    )


@given(st.lists(st.tuples(bodies(), st.none() | counts), min_size=2, max_size=8), gaps)
def test_no_saving_exceeds_the_bill_whatever_the_usage_says(traffic, gap):
    requests, usages = zip(*traffic, strict=True)
    report = explained(*records(requests, gap, usages))
    assert report.log.broken == []
    for finding in report.findings:
        assert finding.saving_usd <= report.usd
        assert report.usd - finding.saving_usd == finding.usd_after_fix
        assert all(
            min(each.read, each.written, each.plain) >= 0 for each in finding.usages_after_fix
        )
    as_text(report).encode()
    json.dumps(as_json(report))


@given(st.lists(bodies(), min_size=2, max_size=8), gaps, st.integers(1024, 9000))
def test_traffic_whose_usage_shows_full_hits_has_no_findings(requests, gap, read):
    assert explained(*records(requests, gap, [Usage(read, {}, 3)] * len(requests))).findings == []


@given(st.lists(bodies(), min_size=2, max_size=8), gaps)
def test_any_fix_when_sent_costs_what_was_promised(requests, gap):
    for finding in explained(*records(requests, gap)).findings:
        assert again(finding).usd == finding.usd_after_fix


@pytest.mark.parametrize("count", [5, 13, 24])
@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_is_gone_once_the_change_that_is_shown_has_been_made(name, count):
    make, gap, *_ = BROKEN[name]
    report = explained(*({"timestamp": START + gap * n, "request": make(n)} for n in range(count)))
    for finding in report.findings:
        example = [*finding.requests_after_fix()][finding.changed_line - 1]
        body = make(finding.changed_line - 1)
        for path, _, after in finding.change:
            parent, _, last = path.rpartition("[")
            if last[:-1].isdigit() and len(items := edits.get(body, parent)) == int(last[:-1]):
                path, after = parent, [*items, after]  # an item is added
            body = body if path == "timestamp" else edits.put(body, path, after)
        assert body == example.body
        later = again(finding)
        assert later.usd == finding.usd_after_fix
        if finding.saving_usd > Decimal(0):
            assert (finding.cause, finding.place) not in [
                (each.cause, each.place) for each in later.findings
            ]
            assert len(later.findings) < len(report.findings)
