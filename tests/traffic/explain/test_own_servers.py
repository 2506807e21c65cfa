"""llama.cpp, vLLM, SGLang and unknown models: plain prefix caches, with savings in tokens."""

import pytest

from minitransformer.traffic.explain.as_json import as_json
from minitransformer.traffic.explain.text import as_text
from tests.serving import claude, gpt, text, user
from tests.traffic.explain.logs import RULES, START, explained, prose, stamped, turns

SYSTEM, TURN = 1293, 178  # tokens


def chat(n, read, system=RULES, seed="", model="ours", **options):
    body = gpt(model, {"role": "system", "content": system}, *turns(n, seed), **options)
    details = {} if read is None else {"prompt_tokens_details": {"cached_tokens": read}}
    return {"request": body, "response": {"usage": {"prompt_tokens": size(n), **details}}}


def size(n):
    return SYSTEM + TURN // 2 + TURN * n if n >= 0 else 0


def causes(*records):
    timed = (each | {"timestamp": START + 3600 * n} for n, each in enumerate(records))
    return [(each.cause, each.lines) for each in explained(*timed).findings]


@pytest.mark.parametrize("block", [1, 16, 528])
def test_hits_that_are_rounded_down_to_a_block_are_no_fault(block):
    assert causes(*(chat(n, size(n - 1) // block * block) for n in range(12))) == []


def test_a_history_that_the_server_lost_is_evicted_though_the_system_text_hit():
    records = (chat(n // 2, SYSTEM * (n > 0), seed=n % 2) for n in range(8))
    assert causes(*records) == [("evicted", [3, 4, 5, 6, 7, 8])]


def test_a_count_of_0_is_a_miss_and_no_count_is_not():
    assert causes(*(chat(n, 0) for n in range(3))) == [("evicted", [2, 3])]
    report = explained(*(chat(n, None) for n in range(3)))
    assert (report.findings, as_json(report)["read_share"]) == ([], None)
    assert "--enable-prompt-tokens-details" in as_text(report)


def test_a_server_that_gives_counts_means_0_when_it_leaves_one_out():
    assert causes(chat(0, None), chat(1, size(0)), chat(2, None)) == [("evicted", [3])]


def test_a_fault_in_the_prompt_is_found_even_with_no_count():
    (finding,) = explained(*(chat(n, None, stamped(n)) for n in range(4))).findings
    assert (finding.cause, finding.saving_usd) == ("changed_prefix", None)
    assert finding.saving_tokens == pytest.approx(sum(map(size, range(3))), rel=0.05)


def test_a_model_that_cannot_go_back_loses_all_to_the_difference_and_is_not_evicted():
    systems = (f"{RULES[:2500]}Time: {n}.\n{RULES[2500:]}" for n in range(4))
    found = causes(*(chat(n, 0, system) for n, system in enumerate(systems)))
    assert found == [("changed_prefix", [2, 3, 4])]


def test_salts_keep_requests_apart():
    assert causes(*(chat(0, 0, cache_salt=str(n)) for n in range(3))) == []


def test_llama_cpp_is_known_by_its_timings_whatever_the_model_is_called():
    def streamed(n):
        timings = {"cache_n": size(n - 1), "prompt_n": size(n) - size(n - 1), "predicted_n": 4}
        return chat(n, None, model="gpt-4o") | {"response": {"timings": timings}}

    report = explained(*map(streamed, range(3)))
    assert (report.usd, report.doubts, report.counted.read) == (None, {}, size(0) + size(1))


@pytest.mark.parametrize(("read", "found"), [(0, [("changed_prefix", [2, 3, 4])]), (1290, [])])
def test_a_billing_header_is_a_fault_only_on_a_server_that_keeps_it(read, found):
    def record(n):
        system = [text(f"x-anthropic-billing-header: {n}"), text(RULES, "5m")]
        usage = {"input_tokens": 1330 - read, "cache_read_input_tokens": read}
        body = claude(user(prose(n, 2)), system=system, model="ours")
        return {"request": body, "response": {"usage": usage}}

    assert causes(*map(record, range(4))) == found
