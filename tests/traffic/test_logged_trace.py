"""`replay` on the logs that `explain` reads."""

import json

import pytest

from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.logged_trace import trace_of
from minitransformer.traffic.replay import replay
from tests.helpers import run
from tests.serving import response_to
from tests.traffic.explain.logs import asking, explained
from tests.traffic.explain.programs import KINDS, OWN_SERVER, Program, billed


def trace(*records):
    return trace_of(parse_log(json.dumps(records)))


@pytest.mark.parametrize("fault", ["", "clock on top"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_store_with_no_limit_reads_what_such_a_server_reported(kind, fault):
    records, _ = billed(Program(kind, OWN_SERVER, seed=1, fault=fault))
    outcome, report = replay(trace(*records)), explained(*records)
    assert outcome.input_tokens == report.counted.prompt
    assert outcome.hit_rate == pytest.approx(report.read_share, abs=0.02)
    assert replay(trace(*records), capacity=500).cached_tokens <= 500 * len(records)


def test_models_and_workspaces_share_nothing():
    others = asking(1, model="claude-opus-4-8"), {"request": asking(2), "cache": "another"}
    assert replay(trace(asking(0), *others)).cached_tokens == 0
    assert replay(trace(asking(0), asking(1))).cached_tokens > 1200


def test_the_command_says_what_it_left_out_and_what_it_cannot_do():
    def replayed(records, *options):
        return run("replay", "-", "--json", *options, stdin=json.dumps(records).encode())

    held = response_to("gpt-5", "And?", previous_response_id="r")
    code, output, errors = replayed([asking(0), asking(1), held])
    assert (code, json.loads(output)["requests"]) == (0, 2)
    assert "Left out: 1 request, first at item 3" in errors
    assert "no timestamps" in replayed([asking(0)], "--ttl", "5m")[2]
    assert "item 2: it has no messages" in replayed([asking(0), {}])[2]
