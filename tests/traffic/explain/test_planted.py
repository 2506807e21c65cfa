"""One planted fault gives one finding, at its place, that saves what the healthy twin pays less."""

import re
from dataclasses import replace

import pytest

from minitransformer.traffic.explain.as_json import as_json
from tests.serving import SONNET
from tests.traffic.explain.logs import explained
from tests.traffic.explain.programs import KINDS, OWN_SERVER, Program, billed

MODELS = SONNET, "gpt-5.6", "gpt-4o", OWN_SERVER
TALKS, WITH_MARKERS = ("agent", "chat"), (SONNET, "gpt-5.6")
SYSTEM = r"system\[0\]|messages\[0\]\.content\[0\]"
# The kinds of program and the models that can have it, its cause, and a pattern of its path.
FAULTS = {
    "clock on top": (KINDS, MODELS, "changed_prefix", SYSTEM),
    "clock below": (
        (*TALKS, "fan-out"),
        MODELS,
        "changed_prefix",
        r"system\[1\]|messages\[0\]\.content\[1\]",
    ),
    "examples shuffled": (KINDS, MODELS, "reordered", SYSTEM),
    "tool added": (["agent"], MODELS, "changed_prefix", "tools$"),
    "tools shuffled": (["agent"], MODELS, "reordered", "tools$"),
    "keys sorted": (["agent"], MODELS, "reordered", r"messages\[\d\].*(input|arguments)"),
    "window": (TALKS, [*WITH_MARKERS, OWN_SERVER], "changed_prefix", r"messages\[[01]\]"),
    "effort changes": (TALKS, MODELS[:3], "changed_prefix", ".*effort"),
    "no markers": (KINDS, WITH_MARKERS, "no_marker", ""),
    "pauses": ((*TALKS, "retrieval"), [SONNET], "expired", ""),
    "question first": (
        ["fan-out"],
        MODELS,
        "stranded_static_text|changed_prefix",
        r"messages\[[01]\]",
    ),
    "marker on the question": (["fan-out"], [SONNET], "no_marker", r"messages\[0\]\.content\[0\]"),
    "all at once": (["fan-out"], MODELS[:3], "parallel", ""),
    "cache off": (KINDS, [OWN_SERVER], "cache_off", "cache_prompt"),
}
PLANTED = [
    Program(kind, model, seed=0, fault=fault)
    for fault, (kinds, models, _, _) in FAULTS.items()
    for kind in kinds
    for model in models
]


def check_planted(program):
    (records, cost), (healthy, less) = billed(program), billed(program.healthy())
    assert explained(*healthy).findings == []
    report = as_json(explained(*records))
    (finding,) = report["findings"]
    *_, cause, path = FAULTS[program.fault]
    assert re.fullmatch(cause, finding["cause"])
    assert re.match(path, finding.get("path", ""))
    saving = finding["saving_tokens" if program.model == OWN_SERVER else "saving_usd"]
    assert saving == pytest.approx(float(cost - less), rel=0.2)
    for row in report["usage"]:  # every token that was not read is new, or has one cause
        assert min(row["new_tokens"], *row["lost_tokens"].values(), 0) == 0
        unread = row["new_tokens"] + sum(row["lost_tokens"].values())
        assert unread == row["written_tokens"] + row["plain_tokens"]


def named(program):
    return f"{program.fault}, {program.kind}, {program.model}"


ONE_OF_EACH = list({program.fault: program for program in reversed(PLANTED)}.values())
OTHERS = [pytest.param(each, marks=pytest.mark.slow) for each in PLANTED if each not in ONE_OF_EACH]


@pytest.mark.parametrize("program", ONE_OF_EACH + OTHERS, ids=named)
def test_a_planted_fault_is_the_only_finding(program):
    check_planted(replace(program, seed=PLANTED.index(program)))


@pytest.mark.slow
@pytest.mark.parametrize("program", PLANTED[::5], ids=named)
def test_more_traffic_with_the_same_fault_never_hides_it(program):
    for sessions in (2, 12):
        check_planted(replace(program, seed=sessions, sessions=sessions))
