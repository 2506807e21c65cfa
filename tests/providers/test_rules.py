"""The providers' rules, case by case. Each runs on the bare rules, and through the official SDKs.

The local engines' case, blocks against a radix tree, is in test_indexes.py.
"""

from typing import get_args

import pytest
from anthropic.types import Model
from openai.types import AllModels

from minitransformer.providers import anthropic, rules
from minitransformer.providers.estimates import block_sizes, layout_of
from minitransformer.providers.ledger import Entry, Ledger
from minitransformer.providers.models import (
    HOUR,
    HOURS_12,
    MINUTES_5,
    MODELS,
    rules_for,
    why_no_rules,
)
from tests.serving import (
    BREAKPOINT,
    SONNET,
    BareRules,
    Sdks,
    claude,
    gpt,
    response_to,
    start_server,
    system_ending_at,
    text,
    user,
)

LONG = "A fixed text. " * 80
TOOL = {"name": "find", "description": LONG, "input_schema": {"type": "object", "required": []}}
MARKER = {"cache_control": {"type": "ephemeral"}}
IN_MEMORY = {"prompt_cache_retention": "in_memory"}


@pytest.fixture(scope="module")
def server():
    server = start_server()
    yield server
    server.stop()


@pytest.fixture(params=["rules", "sdk"])
def api(request):
    return BareRules() if request.param == "rules" else Sdks(request.getfixturevalue("server"))


def numbered(count, *marked):
    blocks = [
        text(f"{n:03} " * 30, "5m" if n in (count, *marked) else None) for n in range(1, count + 1)
    ]
    return claude(user(*blocks))


def cached(usage):
    return usage.read + usage.written


@pytest.mark.parametrize(
    ("third", "hits"), [(numbered(35), False), (numbered(34), True), (numbered(35, 15), True)]
)
def test_a_marker_looks_back_twenty_positions(api, third, hits):
    first, second = api.send(numbered(10)), api.send(numbered(15))
    assert (first.read, second.read, second.written) == (0, first.written, 5 * 121)
    assert api.send(third).read == (cached(second) if hits else 0)


def test_a_run_of_tool_calls_or_results_is_one_position(api):
    calls = [{"type": "tool_use", "id": f"t{n}", "name": "find", "input": {}} for n in range(25)]
    results = [{"type": "tool_result", "tool_use_id": f"t{n}", "content": "ok"} for n in range(25)]
    first = api.send(claude(user(LONG), **MARKER))
    turn = [{"role": "assistant", "content": calls}, user(*results)]
    assert api.send(claude(user(LONG), *turn, **MARKER)).read == first.written > 0


@pytest.mark.parametrize(("marked", "reads"), [(6, False), (5, True)])
def test_entries_are_written_only_at_markers(api, marked, reads):
    for turn in range(3):
        texts = [*(str(n) * 250 for n in range(5)), f"changing {turn}"]
        usage = api.send(
            claude(user(*(text(t, "5m" if n == marked else None) for n, t in enumerate(texts, 1))))
        )
        assert (usage.read > 0) == (reads and turn > 0)


def test_a_conversation_with_a_top_level_marker_and_then_with_explicit_ones(api):
    turns = [[user("Hi")]]
    for number in range(3):
        turns.append(
            [*turns[-1], {"role": "assistant", "content": f"Reply {number}"}, user("Go on")]
        )
    usages = [api.send(claude(*turn, system=LONG, **MARKER)) for turn in turns]
    assert [usage.read for usage in usages] == [0, *map(cached, usages[:-1])]
    assert all(usage.written for usage in usages)
    for turn, before in zip(turns, usages, strict=True):
        again = api.send(
            claude(*turn[:-1], user(text(turn[-1]["content"], "5m")), system=[text(LONG)])
        )
        assert (again.read, again.written) == (cached(before), 0)


def test_four_markers_are_nested_prefixes(api):
    def send(documents, *said):
        system = [text("Instructions", "5m"), text(documents, "5m")]
        blocks = [*map(text, said[:-1]), text(said[-1], "5m")]
        return api.send(claude(user(*blocks), tools=[TOOL | MARKER], system=system))

    tools = api.send(claude(tools=[TOOL | MARKER])).written
    first = send("Documents", "Hi")
    assert send("Other documents", "Hi").read == tools + len("\nInstructions")
    assert send("Documents", "Bye").read == tools + len("\nInstructions\nDocuments")
    assert send("Documents", "Hi", "More").read == cached(first)


def test_mixed_lifetimes(api):
    api.send(claude(system=system_ending_at((1800, "1h"))))
    usage = api.send(claude(system=system_ending_at((1800, None), (1900, "1h"), (2048, "5m"))))
    assert (usage.read, usage.written_by_lifetime) == (1800, {HOUR: 100, MINUTES_5: 148})


def test_a_five_minute_hit_is_disregarded_when_a_later_hour_marker_misses(api):
    api.send(claude(system=system_ending_at((2000, "5m"))))
    usage = api.send(claude(system=system_ending_at((2000, None), (5000, "1h"))))
    assert (usage.read, usage.written, usage.written_by_lifetime[HOUR]) == (0, 5000, 5000)


def test_reading_through_an_hour_marker_renews_for_five_minutes_only(api):
    api.send(claude(system=system_ending_at((2000, "5m"))))
    assert api.send(claude(system=system_ending_at((2000, "1h")))).read == 2000
    api.clock.now += 360
    assert api.send(claude(system=system_ending_at((2000, "1h")))).read == 0


@pytest.mark.parametrize(("ttl", "seconds"), [("5m", 300), ("1h", 3600)])
def test_a_read_renews_the_lifetime(api, ttl, seconds):
    reads = []
    for gap in (0, seconds - 1, seconds - 1, seconds + 1):
        api.clock.now += gap
        reads.append(api.send(claude(system=system_ending_at((1100, ttl)))).read)
    assert reads == [0, 1100, 1100, 0]


def test_a_marker_within_a_hit_is_renewed_too(api):
    for gap in (0, 200):
        api.clock.now += gap
        api.send(claude(system=system_ending_at((1100, "5m"), (1200, "5m"))))
    api.clock.now += 200
    assert api.send(claude(system=system_ending_at((1100, "5m")))).read == 1100


@pytest.mark.parametrize(
    ("model", "minimum"), [(SONNET, 1024), ("claude-opus-5-5", 512), ("claude-haiku-4-5", 4096)]
)
def test_below_the_minimum_nothing_is_cached_and_nothing_is_said(api, model, minimum):
    usages = [
        api.send(claude(model=model, system=system_ending_at((n, "5m"))))
        for n in (minimum - 1, minimum)
    ]
    assert [(usage.read, usage.written) for usage in usages] == [(0, 0), (0, minimum)]


def test_without_a_marker_nothing_is_cached(api):
    assert [cached(api.send(claude(system=LONG))) for _ in range(2)] == [0, 0]


def test_max_tokens_0_warms_the_cache(api):
    body = claude(system=system_ending_at((1100, "5m")))
    warming = api.send(body | {"max_tokens": 0})
    assert (warming.written, warming.output, api.send(body).read) == (1100, 0, 1100)


def test_what_a_change_loses(api):
    body = claude(user(text("Hi", "5m")), tools=[TOOL], system=[text("Be brief", "5m")])
    whole, to_system = api.send(body).written, api.send(body | {"messages": [user("Bye")]}).read
    assert 0 < to_system < whole == api.send(body).read
    assert api.send(body | {"tool_choice": {"type": "none"}}).read == to_system
    assert api.send(body | {"thinking": {"type": "adaptive"}}).read == to_system
    assert api.send(body | {"output_config": {"effort": "low"}}).read == to_system
    assert api.send(body | {"output_config": {"effort": "high"}}).read == whole
    assert api.send(body, workspace="other").read == 0
    assert api.send(body | {"model": "claude-sonnet-5"}).read == 0
    swapped_keys = TOOL | {"input_schema": {"required": [], "type": "object"}}
    assert api.send(body | {"tools": [swapped_keys]}).read == 0
    assert api.send(body | {"tools": [dict(reversed(TOOL.items()))]}).read == whole


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (claude(system=[text("a", "5m")] * 5), "at most 4"),
        (claude(system=[text("a", "5m")] * 4, **MARKER), "at most 4"),
        (claude(system=[text("a", "5m"), text("b", "1h")]), "cannot follow"),
        (claude(system=[text("", "5m")]), "empty text"),
        (claude(user(text("a", "1h")), **MARKER), "differs from the top-level"),
        (claude(system=[text("a", "2h")]), "must be one of 5m, 1h"),
        (claude(user("a") | MARKER), "not on a message"),
        (claude(tools=[TOOL | MARKER | {"defer_loading": True}]), "deferred tool"),
        (gpt("gpt-5.6", user("a"), prompt_cache_options={"ttl": "12h"}), "Responses API only"),
        (gpt("gpt-4o", user(text("a") | BREAKPOINT)), "GPT-5.6 or later"),
        (gpt("gpt-4o", user("a"), prompt_cache_retention="24h"), "must be one of in_memory"),
    ],
)
def test_what_the_api_refuses(api, body, message):
    with pytest.raises(api.errors, match=message):
        api.send(body)


def test_a_top_level_marker_on_a_marked_block_takes_no_fifth_place(api):
    body = claude(user(text("Hi", "5m")), system=[text(LONG, "5m")] * 3, **MARKER)
    assert api.send(body).written == api.send(body).read > 0


@pytest.mark.parametrize(
    ("model", "tokens", "read"),
    [("gpt-4o", 2006, 1920), ("gpt-4o", 1023, 0), ("gpt-4o", 1152, 1024), ("gpt-5.5", 4000, 2048)],
)
def test_automatic_caching_goes_in_steps_and_has_no_write_fee(api, model, tokens, read):
    first, second = (api.send(gpt(model, user("x" * (tokens - 19)))) for _ in range(2))
    assert (first.prompt, cached(first), second.read, second.written) == (tokens, 0, read, 0)


def test_automatic_caching_cuts_within_a_message_and_forgets(api):
    for ending, gap, options, read in [
        ("a", 0, IN_MEMORY, 0),
        ("b", 299, IN_MEMORY | {"prompt_cache_key": "only steers routing"}, 1024),
        ("c", 301, {}, 0),  # which asks for 24 hours, by default
        ("d", 80_000, {}, 1024),
    ]:
        api.clock.now += gap
        assert api.send(gpt("gpt-5", user(LONG + ending * 300), **options)).read == read


def test_gpt_5_6_needs_a_marker_to_hit_before_a_changing_question(api):
    def send(question, marker, **options):
        developer = {"role": "developer", "content": [text(LONG) | marker]}
        return api.send(gpt("gpt-5.6-sol", developer, user(question), **options))

    assert [send(question, {}).read for question in "ab"] == [0, 0]
    assert [send(question, BREAKPOINT).read for question in "cd"] == [0, len(LONG) + 11 - 3]
    assert send("e", BREAKPOINT, prompt_cache_options={"mode": "explicit"}).written == 0
    assert send("f", BREAKPOINT, prompt_cache_key="another").read == 0
    assert cached(send("g", {}, prompt_cache_options={"mode": "explicit"})) == 0


def test_gpt_5_6_hits_at_the_ends_of_messages(api):
    first = api.send(gpt("gpt-5.6", user(LONG)))
    assert api.send(gpt("gpt-5.6", user(LONG + "More"))).read == 0
    assert api.send(gpt("gpt-5.6", user(text(LONG), text("Other")))).read == 0
    assert api.send(gpt("gpt-5.6", user(LONG), user("More"))).read == first.written > 0


def test_gpt_5_6_always_looks_at_the_end_of_the_opening_developer_block(api):
    opening = {"role": "developer", "content": LONG}
    warm = api.send(gpt("gpt-5.6", opening))
    many = [user(f"Message {n}") for n in range(30)]
    assert api.send(gpt("gpt-5.6", opening, *many)).read == warm.written > 0


def tool_output(n, output="ok"):
    return {"type": "function_call_output", "call_id": f"c{n}", "output": output}


def test_gpt_5_6_counts_a_run_of_tool_results_as_one_end(api):
    first = api.send(response_to("gpt-5.6", [user(LONG)]))
    results = [user(LONG), *map(tool_output, range(30))]
    assert api.send(response_to("gpt-5.6", results)).read == first.written > 0


def test_a_tools_output_can_carry_a_marker_which_is_no_part_of_the_prompt(api):
    def send(*items):
        return api.send(response_to("gpt-5.6", [*items], prompt_cache_options={"mode": "explicit"}))

    def marked(n):
        return tool_output(n, [{"type": "input_text", "text": LONG} | BREAKPOINT])

    first = send(marked(0))
    second = send(marked(0), marked(1))
    assert second.read == first.written > 0
    assert send(tool_output(0, LONG), marked(1)).read == cached(second)


@pytest.mark.parametrize(
    ("model", "thinking", "effort"),
    [
        (SONNET, "disabled", "high"),
        ("claude-sonnet-5", "adaptive", "high"),
        ("claude-opus-5", "adaptive", "high"),
        ("claude-opus-5-5", "adaptive", "medium"),
    ],
)
def test_a_setting_that_is_left_out_is_the_models_own_default(api, model, thinking, effort):
    def send(**options):
        return api.send(claude(user(LONG), model=model, **MARKER, **options))

    other = {"adaptive": "disabled", "disabled": "adaptive"}[thinking]
    written = send().written
    assert send(thinking={"type": thinking}, output_config={"effort": effort}).read == written > 0
    assert send(thinking={"type": other}).read == send(output_config={"effort": "low"}).read == 0


def test_the_messages_before_a_summary_are_ignored_unless_it_failed():
    def texts(summary):
        reply = {"role": "assistant", "content": [{"type": "compaction", "content": summary}]}
        body = claude(user("Old"), reply, user("New"), system="Rules")
        blocks = anthropic.parse(body, rules_for(SONNET)).blocks
        return [block.text for block in blocks if block.kind == "text"]

    assert (texts("So far"), texts(None)) == (["Rules", "New"], ["Rules", "Old", "New"])


def test_an_entry_is_readable_once_its_response_has_begun():
    prompt, ledger = (
        anthropic.parse(claude(system=[text(LONG * 4, "5m")]), rules_for(SONNET)),
        Ledger(),
    )
    positions = rules.positions_of(prompt, layout_of(block_sizes(prompt)))
    rules.record(rules.decide(positions, ledger, now=0), ledger, began=0, ready_at=2)
    assert [rules.decide(positions, ledger, now).usage.read > 0 for now in (1, 2, 300, 301)] == [
        0,
        1,
        1,
        0,
    ]


def test_the_ledger_drops_what_has_expired_or_is_over_its_limit():
    ledger = Ledger()
    for now in range(5000):
        ledger.prune(now, most_per_lifetime=1000)
        ledger.record(bytes(now), Entry((MINUTES_5, HOUR)[now % 2], now, now))
    assert len(ledger.entries) == 150 + 1001


def test_speed_and_citations_lose_the_system_text_and_keep_the_tools():
    api, source = BareRules(), {"type": "text", "data": "d"}
    body = claude(tools=[TOOL | MARKER], system=[text("Be brief", "5m")])
    tools = api.send(claude(tools=[TOOL | MARKER])).written
    cited = {"type": "document", "source": source, "citations": {"enabled": True}}
    assert cached(api.send(body)) == api.send(body | {"speed": "standard"}).read > tools
    assert api.send(body | {"speed": "fast"}).read == tools
    assert api.send(body | {"output_config": {"format": {"type": "json_schema"}}}).read == tools
    assert api.send(body | {"messages": [user(cited)]}).read == tools


def test_what_is_no_part_of_the_prefix(api):
    def send(*messages, header="x", tools=()):
        system = [text(f"x-anthropic-billing-header: {header}"), text(LONG)]
        return api.send(claude(user("Hi"), *messages, system=system, tools=[*tools], **MARKER))

    deferred, loading = (
        TOOL | {"defer_loading": True},
        [{"type": "tool_reference", "tool_name": "find"}],
    )
    first = send()
    assert send(header="y", tools=[deferred]).read == first.written > 0
    loaded = send(
        user({"type": "tool_result", "tool_use_id": "t", "content": loading}), tools=[deferred]
    )
    assert (loaded.read, loaded.written > len(LONG)) == (first.written, True)
    effort = {"role": "system", "content": [], "output_config": {"effort": "low"}}
    assert send(effort, user("More")).read == first.written


@pytest.mark.parametrize(
    ("model", "is_dropped"), [("claude-haiku-4-5", True), ("claude-opus-4-6", False)]
)
def test_some_models_drop_the_thinking_of_earlier_turns(api, model, is_dropped):
    def tokens(thought, last):
        thinking = {"type": "thinking", "thinking": thought, "signature": "s"}
        reply = {"role": "assistant", "content": [thinking, text("So")]}
        return api.send(claude(user("Hi"), reply, user(last), model=model)).prompt

    result = {"type": "tool_result", "tool_use_id": "t", "content": "ok"}
    assert (tokens("Hm", text("And")) == tokens(LONG, text("And"))) == is_dropped
    assert tokens("Hm", result) < tokens(LONG, result)  # that is still the same turn


@pytest.mark.parametrize(
    "change", [{"reasoning_effort": "low"}, {"verbosity": "low"}, {"parallel_tool_calls": False}]
)
@pytest.mark.parametrize("model", ["gpt-5", "gpt-5.6"])
def test_openais_settings_lose_everything(api, model, change):
    body = gpt(model, user(LONG))
    assert [api.send(each).read > 0 for each in (body, body | change, body)] == [False, False, True]


def test_the_responses_api_has_the_same_rules_and_a_longer_lifetime(api):
    assert [api.send(response_to("gpt-4o", q, instructions=LONG)).read for q in "ab"] == [0, 1024]
    body = response_to("gpt-5.6", LONG, prompt_cache_options={"ttl": "12h"})
    written = api.send(body).written_by_lifetime
    api.clock.now += HOURS_12 - 1
    assert written == {HOURS_12: api.send(body).read}


def test_every_model_that_the_sdks_list_has_rules_or_a_reason():
    def names(kind):
        return (
            [kind] if isinstance(kind, str) else [n for part in get_args(kind) for n in names(part)]
        )

    listed = {*names(Model), *names(AllModels)}
    assert len(listed) > 100
    assert [name for name in listed if (name in MODELS) == bool(why_no_rules(name))] == []
