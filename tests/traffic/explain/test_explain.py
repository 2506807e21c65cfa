"""`explain`: each cause and its place, healthy logs, files as saved, and a loop through `serve`."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from minitransformer import survey
from minitransformer.traffic.explain.as_json import as_json
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.explain.report import explain
from minitransformer.traffic.explain.text import as_text
from minitransformer.traffic.records import read_text
from tests.helpers import run
from tests.serving import Sdks, claude, gpt, start_server, text, user
from tests.traffic.explain.logs import (
    BROKEN,
    HEALTHY,
    RULES,
    START,
    TOOLS,
    answers,
    asking,
    documents,
    lines_of,
    prose,
    question,
    report_of,
    shuffled,
    stamped,
)


@pytest.mark.parametrize("name", BROKEN)
def test_each_fault_has_one_finding_whose_fix_saves_money(name):
    make, gap, *expected = BROKEN[name]
    report = report_of(make, gap)
    (finding,) = as_json(report)["findings"]
    found = [finding["cause"], finding.get("path"), finding.get("offset")]
    assert found == [
        seen if wanted is ... else wanted for wanted, seen in zip(expected, found, strict=True)
    ]
    assert finding["saving_usd"] == pytest.approx(float(report.usd) - finding["after_fix"]["usd"])
    assert finding["saving_usd"] > 0
    assert all(usage.read for usage in report.findings[0].usages_after_fix[1:])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_log_has_no_findings(name):
    assert report_of(HEALTHY[name]).findings == report_of(HEALTHY[name], count=16).findings == []


def test_findings_are_ranked_by_money_and_compared_with_the_best_earlier_request():
    small, large = (
        BROKEN["the survey"][0],
        lambda n: asking(n, system=[text(f"{n}\n{prose(1, 500)}", "5m")]),
    )
    report = report_of(lambda n: (small, large)[n % 2](n), count=10)
    assert [(f.cause, f.lines[0], f.compared_with) for f in report.findings] == [
        ("changed_prefix", 4, 2),
        ("stranded_static_text", 3, 1),
    ]


def test_a_fix_gets_no_credit_for_mending_another_fault():
    report = report_of(
        lambda n: asking(n, tools=TOOLS[:: (-1) ** n], system=[text(stamped(n), "5m")])
    )
    assert [(each.cause, each.place.path) for each in report.findings] == [
        ("changed_prefix", "system[0].text")
    ]
    assert [each.cause for each in report.other_losses] == ["reordered"]


def test_a_heavy_loss_is_a_finding_even_if_no_one_change_mends_it():
    def body(n):
        tool = TOOLS[0] | {"description": f"Day {n}"}
        return asking(n, tools=[tool], system=[text(stamped(n), "5m")])

    (finding,) = report_of(body).findings
    assert (finding.place.path, finding.saving_usd) == ("tools[0].description", 0)


def test_a_marker_below_the_minimum_is_a_finding_even_in_one_request():
    (finding,) = report_of(lambda n: asking(n, system=[text("Be brief", "5m")]), count=1).findings
    assert (finding.cause, finding.promises_a_saving) == ("below_minimum", False)


def test_tags_move_with_the_text_that_they_enclose():
    (finding,) = report_of(BROKEN["documents before the instructions"][0]).findings
    fixed = next(iter(finding.requests_after_fix())).body
    assert fixed["system"][0]["text"] == RULES
    assert fixed["messages"][0]["content"][-1]["text"] == documents(0).strip()


@pytest.mark.parametrize("users", [3, 30])
def test_a_tenants_block_goes_after_the_text_that_all_share(users):
    def body(n):
        tenant, own = text(prose(f"tenant {n % 3}", 40), "5m"), text(prose(f"user {n}", 10))
        return asking(n, system=[tenant, text(RULES, "5m"), own])

    (finding,) = report_of(body, count=users).findings
    assert next(iter(finding.requests_after_fix())).body["system"][0] == text(RULES, "5m")


def test_a_miss_between_two_apis_is_not_called_rounding():
    bodies = (
        gpt("gpt-5", {"role": "system", "content": RULES}, question(0)),
        {"model": "gpt-5", "instructions": RULES, "input": "Hi"},
    )
    (finding,) = report_of(bodies.__getitem__, count=2).findings
    assert (finding.place.was, finding.place.now) == ("Chat Completions", "Responses")


def test_a_marker_on_text_that_is_always_new():
    report = report_of(lambda n: claude(user(text(prose(n), "5m"))))
    (finding,) = report.findings
    assert (finding.cause, finding.usd_after_fix) == ("changed_prefix", report.uncached_usd)


@pytest.mark.parametrize(
    ("name", "advice", "followed"),
    [
        ("no marker in a conversation", "top-level cache_control", HEALTHY["a conversation"]),
        ("no marker", "End the fixed text with a cache_control", asking),
        ("twenty minutes apart", '"ttl": "1h"', HEALTHY["an hour's lifetime"]),
    ],
)
def test_following_the_advice_costs_what_was_replayed(name, advice, followed):
    make, gap, *_ = BROKEN[name]
    (finding,) = report_of(make, gap).findings
    assert advice in finding.fix
    assert finding.usd_after_fix == report_of(followed, gap).usd


def test_a_request_that_got_an_error_is_counted_and_is_not_broken():
    failed = json.dumps({"request": asking(0), "response": {"error": {"type": "rate_limit_error"}}})
    log = parse_log("\n".join([*lines_of([asking(0)]), failed]))
    assert (len(log.requests), log.failed, log.repeats, log.broken) == (1, 1, 0, [])


def test_where_no_lifetime_helps_the_fix_is_not_to_cache():
    report = report_of(asking, gap=7200)
    assert report.findings[0].fix.startswith("Stop caching")
    assert report.findings[0].usd_after_fix == report.uncached_usd < report.usd


def test_without_timestamps_there_is_no_verdict_on_lifetimes():
    report = explain(parse_log(json.dumps([asking(n) for n in range(4)])))
    assert (report.findings, report.estimated) == ([], 4)
    assert "no verdict on lifetimes" in as_text(report)
    assert "Tokens are estimates" in as_text(report)


def with_usage(n, read, output=1, message_id=None):
    usage = {"input_tokens": 100, "cache_read_input_tokens": read, "output_tokens": output}
    response = {
        "id": message_id or f"msg_{n}",
        "usage": usage | {"cache_creation_input_tokens": 10_000 - read},
    }
    body = asking(n, system=[text(RULES * 7, "5m")])
    return json.dumps({"timestamp": START + n * 10, "request": body, "response": response})


def test_reported_usage_is_used_and_a_miss_that_the_rules_lack_is_unexplained():
    report = explain(
        parse_log("\n".join(with_usage(n, read, 200) for n, read in enumerate([0, 10_000, 0])))
    )
    assert (report.usd, report.estimated) == (2 * Decimal("0.0408") + Decimal("0.0063"), 0)
    assert [(finding.cause, finding.lines) for finding in report.findings] == [("unexplained", [3])]


def test_lines_with_one_message_id_are_one_request():
    report = explain(
        parse_log("\n".join(with_usage(0, 0, output, "same") for output in (1, 1, 40)))
    )
    assert ([usage.output for usage in report.usages], report.log.repeats) == ([40], 2)


def test_batch_lines_are_at_batch_prices():
    for body, name in [(asking(0), "params"), (gpt("gpt-5", user(RULES)), "body")]:
        batched, plain = (
            explain(parse_log(json.dumps(x))).usd for x in ({"custom_id": "a", name: body}, body)
        )
        assert 2 * batched == plain


def test_files_as_people_save_them(tmp_path):
    def summary(content):
        (tmp_path / "log").write_bytes(content.encode())
        report = explain(parse_log(read_text(tmp_path / "log")))
        return (
            report.usd,
            report.log.broken,
            [(f.cause, f.place, f.tokens) for f in report.findings + report.other_losses],
        )

    def records(spell_time):
        bodies = [
            asking(n, system=[text(f"時刻\u2028{n}\n{RULES}", "5m")]) for n in (0, 0, 1, 2, 2)
        ]
        return [
            {"timestamp": spell_time(START + 200 * n * n), "request": b}
            for n, b in enumerate(bodies)
        ]

    clean = summary("\n".join(map(json.dumps, records(int))))
    assert clean[2][0][0] == "changed_prefix"
    for spell_time in (
        str,
        lambda t: t * 1000,
        lambda t: datetime.fromtimestamp(t, UTC).isoformat()[:19] + "Z",
    ):
        lines = [json.dumps(record, ensure_ascii=False) for record in reversed(records(spell_time))]
        assert summary("\ufeff\r\n" + "\r\n\r\n".join(lines) + "\r\n") == clean
    assert summary(json.dumps(records(float), indent=2)) == clean


def test_broken_lines_are_named_and_counted():
    bad = [
        "{",
        "[]",
        '{"model": "gpt-4o"}',
        json.dumps(asking(0, model="claude-9")),
        lines_of([asking(0)])[0].replace(str(START), '"noon"'),
    ]
    report = explain(parse_log("\n".join([*lines_of([asking(0)]), "", *bad])))
    assert [number for number, _ in report.log.broken] == [3, 4, 5, 6, 7]
    assert "5 lines that could not be used" in as_text(report)
    for content, message in [
        ("", "no usable requests"),
        ("[{}, \n{", "broken at line 2"),
        ("[" * 10**5, "line 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            parse_log(content)


def test_the_command_as_a_check_prints_prompts_as_text():
    def check(lines, *options):
        return run(
            "explain", "-", "--min-read-share", "0.8", *options, stdin="\n".join(lines).encode()
        )

    healthy = lines_of(map(asking, range(9)))
    hostile = lines_of(
        asking(n, system=[text(f"[red]\x1b[2J\u202e {n}\n{RULES}", "5m")]) for n in range(3)
    )
    code, output, _ = check(healthy, "--json")
    assert (code, json.loads(output)["requests"], json.loads(output)["findings"]) == (0, 9, [])
    code, output, _ = check(hostile)
    assert code == 1
    assert "[red]\\x1b[2J\\u202e·1\\n" in output
    assert check([*healthy, "{"])[0] == check(["{"])[0] == 2


SHORT = RULES[:1300]  # tiny has one token per byte
LOOPS = {
    "changed_prefix": (
        lambda n: asking(n, system=[text(f"Time: 10:0{n}\n{SHORT}", "5m")]),
        lambda n: claude(question(n), user(f"10:0{n}\n"), system=[text(f"Time: {SHORT}", "5m")]),
    ),
    "stranded_static_text": (
        lambda n: claude(
            user(*survey.FORM.filled_in(answers(n), None)), system=[text(SHORT, "5m")]
        ),
        lambda n: claude(user(*survey.FORM.fixed_first(answers(n))), system=[text(SHORT, "5m")]),
    ),
    "reordered": (lambda n: asking(n, tools=shuffled(TOOLS, n)), lambda n: asking(n, tools=TOOLS)),
    "no_marker": (
        lambda n: asking(n, system=SHORT),
        lambda n: asking(n, system=[text(SHORT, "5m")]),
    ),
    "expired": (
        lambda n: asking(n, system=[text(SHORT, "5m")]),
        lambda n: asking(n, system=[text(SHORT, "1h")]),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", LOOPS)
def test_the_predicted_usage_after_a_fix_is_what_the_server_then_reports(tmp_path, cause):
    """Hits and misses must be the same, and each count within 8% of its prompt.

    The fix as a person makes it adds labels that the prediction lacks: the survey's are 7%.
    """
    server = start_server(log=tmp_path / "log")

    def send_all(make):
        client, usages = Sdks(server), []
        for number in range(5):
            server.clock.now += 1200 if cause == "expired" else 0.1
            usages.append(client.send(make(number)))
        return usages

    broken, fixed = LOOPS[cause]
    paid = send_all(broken)
    report = explain(parse_log(read_text(tmp_path / "log")))
    (finding,) = report.findings
    assert (finding.cause, report.usages, report.estimated) == (cause, paid, 0)
    for predicted, real in zip(finding.usages_after_fix, send_all(fixed), strict=True):
        assert (predicted.read > 0, predicted.written > 0) == (real.read > 0, real.written > 0)
        for kind in ("read", "written", "plain"):
            assert abs(getattr(predicted, kind) - getattr(real, kind)) <= 0.08 * real.prompt
    server.stop()
