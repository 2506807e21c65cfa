"""Made-up traffic for `explain`: with one fault each, and healthy."""

import json
import random

from minitransformer import survey
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.explain.report import explain
from tests.serving import BREAKPOINT, SONNET, claude, gpt, response_to, text, user

MARKER = {"cache_control": {"type": "ephemeral"}}
START = 1_790_000_000


def prose(seed, sentences=120):
    draw = random.Random(seed)

    def word():
        return "".join(draw.choices("abcdefghijklmnop", k=5))

    return "".join(" ".join(word() for _ in range(7)) + ". " for _ in range(sentences))


RULES = prose("rules")  # 5,160 characters, which is about 1,290 tokens
TOOLS = [
    {
        "name": name,
        "description": prose(name, 10),
        "input_schema": {"type": "object", "required": []},
    }
    for name in "abc"
]
SWAPPED_KEYS = TOOLS[1] | {"input_schema": {"required": [], "type": "object"}}
EXAMPLES = [f"Example: {prose(n, 2)}\n" for n in range(8)]


def question(n):
    return user(prose(f"question {n}", 2))


def asking(n, ttl="5m", **options):
    return claude(question(n), **{"system": [text(RULES, ttl)], **options})


def answers(n):
    return {topic: f"{prose((topic + str(n)), 1)[:11]}" for topic in survey.TOPICS}


def turns(count, seed=""):
    return [
        {"role": ("user", "assistant")[n % 2], "content": prose(f"{seed}{n}", 8)}
        for n in range(2 * count + 1)
    ]


def shuffled(items, n):
    return random.Random(n).sample(items, len(items))


def lines_of(bodies, gap=10):
    return [
        json.dumps({"timestamp": START + gap * n, "request": body}) for n, body in enumerate(bodies)
    ]


def report_of(make, gap=10, count=8):
    return explain(parse_log("\n".join(lines_of(map(make, range(count)), gap))))


def explained(*records, **options):
    return explain(parse_log("\n".join(map(json.dumps, records)), **options))


def paid(n, body, read=0, written=0, plain=3, gap=20, **usage):
    """A record with Anthropic's usage."""
    counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    response = {"id": f"msg_{n}", "usage": {"input_tokens": plain, **counts, **usage}}
    return {"timestamp": START + gap * n, "request": body, "response": response}


def retrieving(n, ttl, corpus=200):
    *chunks, last = (prose(f"chunk {c}", 20) for c in random.Random(n).sample(range(corpus), 5))
    return claude(
        user(*map(text, chunks), text(last, ttl), text(f"{n}?")), system=[text(RULES, "5m")]
    )


def tidied(messages):
    """All but the last two come back with other spaces."""
    older = [each | {"content": each["content"].replace(". ", ".\n")} for each in messages[:-2]]
    return older + messages[-2:]


def documents(n):
    return "".join(f"<doc>\n{prose(f'{n} {each}', 5)}\n</doc>\n" for each in range(3))


def stamped(n):
    return f"Time: 10:0{n}\n{RULES}"


# How each request is made, the gap between them, and the one finding: its cause, path and offset.
BROKEN = {
    "a timestamp": (
        lambda n: asking(n, system=[text(stamped(n), "5m")]),
        10,
        "changed_prefix",
        "system[0].text",
        10,
    ),
    "a timestamp in text with no sentences": (
        lambda n: asking(n, system=[text(f"t={n} " + RULES.replace(".", ""), "5m")]),
        *(10, "changed_prefix", "system[0].text", 2),
    ),
    "a timestamp in a conversation": (
        lambda n: claude(*turns(n), system=stamped(n), **MARKER),
        *(10, "changed_prefix", "system", 10),
    ),
    "a timestamp on OpenAI": (
        lambda n: gpt("gpt-4o", {"role": "system", "content": stamped(n)}, question(n)),
        *(10, "changed_prefix", "messages[0].content", 10),
    ),
    "an id at the end of the marked block": (
        lambda n: asking(n, system=[text(f"{RULES}Id: {n}", "5m")]),
        *(10, "changed_prefix", "system[0].text", len(RULES) + 4),
    ),
    "a date in a tool": (
        lambda n: asking(n, tools=[TOOLS[0] | {"description": f"Day {n}"}]),
        *(10, "changed_prefix", "tools[0].description", 4),
    ),
    "the marker on the question": (
        lambda n: claude(user(text(f"{n}?", "5m")), system=RULES),
        *(10, "changed_prefix", "messages[0].content[0].text", 0),
    ),
    "a tool added midway": (
        lambda n: asking(n, tools=TOOLS[: 2 + (n > 3)]),
        *(10, "changed_prefix", "tools", None),
    ),
    "a sliding window": (
        lambda n: claude(*turns(n + 6)[2 * n :], system=[text(RULES, "5m")], **MARKER),
        *(10, "changed_prefix", "messages[0].content", 0),
    ),
    "another tool_choice": (
        lambda n: claude(
            *turns(n + 3), system=RULES, tool_choice={"type": "none" if n > 3 else "auto"}, **MARKER
        ),
        *(10, "changed_prefix", "tool_choice", None),
    ),
    "a note on the last turn that the next turn drops": (
        lambda n: claude(
            *turns(n)[:-1], user(f"{turns(n)[-1]['content']}Now: {n}"), system=RULES, **MARKER
        ),
        *(10, "changed_prefix", "messages[0].content", len(turns(0)[0]["content"])),
    ),
    "every earlier message tidied": (
        lambda n: claude(*tidied(turns(n + 1)), system=RULES, **MARKER),
        *(10, "changed_prefix", ..., ...),
    ),
    "a reminder that the next turn drops": (
        lambda n: claude(
            *turns(n)[:-1],
            user(text(turns(n)[-1]["content"]), text("Remember.")),
            system=RULES,
            **MARKER,
        ),
        *(10, "changed_prefix", "messages[0].content[1].text", 0),
    ),
    "a conversation as one growing text": (
        lambda n: claude(user(prose("talk", 40 * (n + 1))), system=[text(RULES, "5m")], **MARKER),
        *(10, "no_marker", "messages[0].content", ...),
    ),
    "documents before the instructions": (
        lambda n: asking(n, system=[text(f"{documents(n)}{RULES}", "5m")]),
        *(10, "changed_prefix", "system[0].text", ...),
    ),
    "other tools each time": (
        lambda n: asking(n, tools=[TOOLS[0] | {"name": f"tool_{n}"}, TOOLS[1]]),
        *(10, "changed_prefix", "tools", None),
    ),
    "four users in turn, each named at the top": (
        lambda n: asking(n, system=[text(f"User {n % 4}.\n{RULES}", "5m")]),
        *(10, "changed_prefix", "system[0].text", 5),
    ),
    "a timestamp that ends a conversation's system text": (
        lambda n: claude(*turns(n), system=f"{RULES}Time: {n}", **MARKER),
        *(10, "changed_prefix", "system", len(RULES) + 6),
    ),
    "the survey": (
        lambda n: claude(
            user(*survey.FORM.filled_in(answers(n), None)), system=[text(RULES, "5m")]
        ),
        *(10, "stranded_static_text", "messages[0].content[1].text", 0),
    ),
    "the survey as one string": (
        lambda n: claude(
            user(survey.answers_in_the_blanks(answers(n))), system=[text(RULES, "5m")]
        ),
        *(10, "stranded_static_text", "messages[0].content", len(survey.QUESTIONS[0]) + 12),
    ),
    "the question before the document": (
        lambda n: gpt("gpt-4o", user(f"{n}?\n{RULES}")),
        *(10, "stranded_static_text", "messages[0].content", 0),
    ),
    "a timestamp in the instructions": (
        lambda n: response_to("gpt-5.6", turns(n), instructions=stamped(n)),
        *(10, "changed_prefix", "instructions", 10),
    ),
    "a timestamp for Claude, in OpenAI's format": (
        lambda n: gpt(
            f"anthropic/{SONNET}",
            {"role": "system", "content": [text(stamped(n), "5m")]},
            question(n),
        ),
        *(10, "changed_prefix", "messages[0].content[0].text", 10),
    ),
    "another effort": (
        lambda n: claude(
            *turns(n + 3),
            system=RULES,
            output_config={"effort": "low" if n > 3 else "max"},
            **MARKER,
        ),
        *(10, "changed_prefix", "output_config.effort", None),
    ),
    "a marker on retrieved chunks": (lambda n: retrieving(n, "5m"), 10, "changed_prefix", ..., ...),
    "no marker on the instructions": (
        lambda n: response_to("gpt-5.6", prose(n, 2), instructions=RULES),
        *(10, "no_marker", "instructions", None),
    ),
    "an hour apart on GPT-5.6": (
        lambda n: response_to("gpt-5.6", RULES),
        3600,
        "expired",
        None,
        None,
    ),
    "tools swapped": (
        lambda n: asking(n, tools=TOOLS[:: 1 if n < 4 else -1]),
        *(10, "reordered", "tools", None),
    ),
    "tools shuffled": (lambda n: asking(n, tools=shuffled(TOOLS, n)), 10, "reordered", ..., ...),
    "keys swapped": (
        lambda n: asking(n, tools=[TOOLS[0], SWAPPED_KEYS if n % 2 else TOOLS[1]]),
        *(10, "reordered", "tools[1].input_schema", 2),
    ),
    "examples shuffled": (
        lambda n: asking(n, system=[text(RULES + "".join(shuffled(EXAMPLES, n)), "5m")]),
        *(10, "reordered", "system[0].text", ...),
    ),
    "no marker": (lambda n: asking(n, ttl=None), 10, "no_marker", "system[0].text", None),
    "no marker, and long gaps": (
        lambda n: asking(n, ttl=None),
        1200,
        "no_marker",
        "system[0].text",
        None,
    ),
    "no marker in a conversation": (
        lambda n: claude(*turns(n), system=RULES),
        10,
        "no_marker",
        ...,
        None,
    ),
    "no marker on GPT-5.6": (
        lambda n: gpt("gpt-5.6", {"role": "developer", "content": RULES}, question(n)),
        *(10, "no_marker", "messages[0].content", None),
    ),
    "explicit mode, and no marker": (
        lambda n: gpt("gpt-5.6", user(RULES), *turns(n), prompt_cache_options={"mode": "explicit"}),
        *(10, "no_marker", "messages[1].content", None),
    ),
    "too short": (
        lambda n: asking(n, system=[text(RULES[:3000], "5m")]),
        10,
        "below_minimum",
        "system[0].text",
        None,
    ),
    "too short on OpenAI": (
        lambda n: gpt("gpt-5", {"role": "system", "content": RULES[:3600]}, question(n)),
        *(10, "below_minimum", "messages[0].content", None),
    ),
    "twenty minutes apart": (asking, 1200, "expired", None, None),
    "twenty minutes apart on OpenAI": (
        lambda n: gpt("gpt-5", user(RULES), prompt_cache_retention="in_memory"),
        1200,
        "expired",
        None,
        None,
    ),
    "many blocks at once": (
        lambda n: claude(*turns(12 * n), system=RULES, **MARKER),
        *(10, "lookback", "messages[0].content", None),
    ),
    "all at once": (asking, 0.01, "parallel", None, None),
    "another model": (
        lambda n: asking(n, model=SONNET if n < 4 else "claude-opus-4-8"),
        *(10, "model_changed", "model", None),
    ),
}
HEALTHY = {
    "one marked prefix": asking,
    "an hour's lifetime": lambda n: asking(n, ttl="1h"),
    "a conversation": lambda n: claude(*turns(n), system=RULES, **MARKER),
    "a conversation that starts short": lambda n: claude(
        *turns(2 * n), system=RULES[:2500], **MARKER
    ),
    "two conversations in turn": lambda n: claude(
        *turns(n // 2, n % 2), system=[text(RULES, "5m")], **MARKER
    ),
    "two applications in turn": lambda n: asking(n, system=[text(prose(n % 2), "5m")]),
    "the survey, fixed text first": lambda n: claude(
        user(*survey.FORM.fixed_first(answers(n))), system=RULES
    ),
    "retrieval": lambda n: retrieving(n, None),
    "retrieval from few chunks": lambda n: retrieving(n, None, corpus=20),
    "a billing header": lambda n: asking(
        n, system=[text(f"x-anthropic-billing-header: {n}"), text(RULES, "5m")]
    ),
    "deferred tools": lambda n: asking(
        n, tools=[TOOLS[0], TOOLS[1] | {"name": f"t{n}", "defer_loading": True}]
    ),
    "history pruned seldom": lambda n: claude(
        *turns(n)[16 * (n > 11) :], system=[text(RULES, "5m")], **MARKER
    ),
    "nothing in common": lambda n: claude(user(prose(n))),
    "short prompts": lambda n: claude(question(n), system="Be brief."),
    "automatic": lambda n: gpt("gpt-4o", {"role": "system", "content": RULES}, question(n)),
    "a conversation on GPT-5.6": lambda n: gpt(
        "gpt-5.6", {"role": "developer", "content": RULES}, *turns(n)
    ),
    "a marker on GPT-5.6": lambda n: gpt("gpt-5.6", user(text(RULES) | BREAKPOINT), question(n)),
}
