"""The exercises of lessons 8 to 10: slow specifications, and the common mistakes."""

import json
import random
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from minitransformer import survey
from minitransformer.course.hints import Attempt, Mistake, expect
from minitransformer.store.block_hash import BlockHashIndex
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.explain.report import explain

Table = list[tuple[int, ...]]


def _block_traffic() -> Iterator[tuple[Table, list[int], int, int, Table]]:
    """The package's index at work: its table, a prompt, block size, capacity, the table after."""
    draw = random.Random(0)
    for size, capacity in [(2, 9), (2, 3), (3, 4), (1, 2)]:
        index = BlockHashIndex(size)
        table: Table = []
        for now in range(60):
            tokens = draw.choices((7, 8), (3, 1), k=draw.randint(1, 9))
            start, end, _ = index.make_room(tokens, size * capacity, now)
            index.insert(tokens[:end], [0] * (end - start), now)
            prefix_at: dict[int, tuple[int, ...]] = {-1: ()}
            ages = []
            for run in index.runs():
                prefix_at[run.depth] = prefix_at[run.depth - 1] + run.tokens
                ages.append((run.last_used, -run.depth, prefix_at[run.depth]))
            before, table = table, [name for _, _, name in sorted(ages)]
            yield before, tokens, size, capacity, table


def match(attempt: Attempt) -> None:
    for table, tokens, size, _, _ in _block_traffic():
        right = max((len(name) for name in table if list(name) == tokens[: len(name)]), default=0)
        result, case = attempt(list(table), list(tokens), size), f"{tokens} in the table {table}"
        known = {"Return a number of tokens, not of blocks.": right // size}
        blocks = [tuple(tokens[end - size : end]) for end in range(size, len(tokens) + 1, size)]
        unchained = size * len(list(takewhile(table.__contains__, blocks)))
        known["A block's name is its whole prefix, not just its own tokens."] = unchained
        known[f"For {case}: a prompt's last block counts too, if it is full."] = right - size
        if isinstance(result, int) and result > len(tokens):
            raise Mistake(f"For {case}: that is more than the prompt. Stop at its last full block.")
        expect(result, right, case, known)


def insert(attempt: Attempt) -> None:
    for table, tokens, size, capacity, right in _block_traffic():
        result = attempt(list(table), list(tokens), size, capacity)
        if not isinstance(result, list) or not all(isinstance(name, tuple) for name in result):
            raise Mistake("Return the new table: a list of tuples.")
        if result == right:
            continue
        own = [name for name in result if list(name) == tokens[: len(name)]]
        hints = {
            "Only full blocks are stored.": any(len(name) % size for name in result),
            "A block that was stored already is moved, not added again.": len(set(result))
            < len(result),
            "Drop names from the front until `capacity` are left.": len(result) > capacity,
            "The tail must go before the head: put the longest name first.": own
            != sorted(own, key=len, reverse=True),
            "Blocks that were stored already have just been used: move them too.": set(result)
            == set(right),
        }
        hint = next((hint for hint, applies in hints.items() if applies), "")
        raise Mistake(
            f"{hint} For {tokens} in blocks of {size}, a capacity of {capacity} and the table "
            f"{table}, expected {right} and got {result}.".strip()
        )


def build_request(attempt: Attempt) -> None:
    """Sixty members, eight minutes apart. The hint is what `explain` finds."""
    draw, log = random.Random(0), []
    for number in range(60):
        answers = dict(draw.choice(list(survey.ANSWERS.values())), Email=f"{number}@example.org")
        time = f"{9 + 8 * number // 60}:{8 * number % 60:02}"
        request = attempt(dict(answers), time, draw.sample(survey.TOOLS, len(survey.TOOLS)))
        if not isinstance(request, dict):
            raise Mistake("Return the request, as a dict.")
        sent = json.dumps(request)
        for name, texts in {
            "the tools": [tool["description"] for tool in survey.TOOLS],
            "the handbook": [survey.HANDBOOK],
            "the questions": survey.QUESTIONS,
            "the answers": answers.values(),
            "the time": [time],
        }.items():
            if not all(json.dumps(text)[1:-1] in sent for text in texts):
                raise Mistake(f"The model must still be given {name}.")
        log.append({"timestamp": 480 * number, "request": request})
    report = explain(parse_log(json.dumps(log)))
    if report.read_share < 0.9:
        hints = [
            f"{each.cause}{f' at {each.place.path}' if each.place else ''}: {each.fix}"
            for each in report.findings
        ]
        raise Mistake("\n".join([f"{report.read_share:.0%} of the tokens are read.", *hints]))


def break_even_hit_rate(attempt: Attempt) -> None:
    for write, read in [(1.25, 0.1), (2, 0.1), (1.25, 0.025), (1, 0.5)]:
        # The cost falls as the hit rate rises, so count the rates at which it is still over 1.
        rates = np.linspace(0, 1, 100_001)
        right = round(float((rates * read + (1 - rates) * write > 1).mean()), 5)
        known = {
            "That is the share of misses. Return the share of hits.": 1 - right,
            "That is reads per write. A hit rate is reads per request.": (write - 1) / (1 - read),
            "A hit is not free: it costs `read`.": (write - 1) / write,
            "Return a share from 0 to 1, not a percentage.": 100 * (write - 1) / (write - read),
            "A miss pays `write` in place of the plain price, not on top.": write
            / (write + 1 - read),
        }
        expect(attempt(write, read), right, f"write={write} and read={read}", known)
