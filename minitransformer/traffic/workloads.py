"""Made-up traffic of four common shapes, for people who have no trace. The same seed repeats it."""

import itertools
import random
from collections.abc import Callable, Iterator

from minitransformer.model.checks import check_integer
from minitransformer.traffic.trace import Arrival, Trace

Text = Callable[[int, int], list[int]]  # tokens that nothing else has, of a length in that range
Prompts = Iterator[list[int]]
MEAN_GAP_SECONDS = 2
MOST_REQUESTS = 100_000


def system_prompt(text: Text, draw: random.Random) -> Prompts:
    """One application: the same instructions, then a question."""
    instructions = text(2000, 2000)
    while True:
        yield instructions + text(20, 400)


def chat(text: Text, draw: random.Random) -> Prompts:
    """Forty conversations at a time. Each turn resends its history, and one in six is the last."""
    instructions = text(300, 300)
    histories = [instructions] * 40
    while True:
        speaker = draw.randrange(len(histories))
        prompt = histories[speaker] + text(20, 150)
        yield prompt
        histories[speaker] = instructions if draw.random() < 1 / 6 else prompt + text(50, 400)


def documents(text: Text, draw: random.Random) -> Prompts:
    """Questions about 200 documents, of which a few are far more popular than the rest."""
    library = [text(1000, 6000) for _ in range(200)]
    popularity = [1 / rank for rank in range(1, len(library) + 1)]
    while True:
        yield draw.choices(library, popularity)[0] + text(10, 60)


def tenants(text: Text, draw: random.Random) -> Prompts:
    """Eight customers, each with long instructions of its own, take strict turns."""
    for instructions in itertools.cycle([text(3000, 3000) for _ in range(8)]):
        yield instructions + text(20, 100)


WORKLOADS = {
    "system-prompt": system_prompt,
    "chat": chat,
    "documents": documents,
    "tenants": tenants,
}


def workload(name: str, requests: int = 1000, seed: int = 0) -> Trace:
    if name not in WORKLOADS:
        raise ValueError(f"the workloads are {', '.join(WORKLOADS)}; there is no {name!r}")
    check_integer("requests", requests, minimum=1)
    if requests > MOST_REQUESTS:
        raise ValueError(f"a workload has at most {MOST_REQUESTS:,} requests")
    draw, unused = random.Random(seed), itertools.count()

    def text(shortest: int, longest: int) -> list[int]:
        return list(itertools.islice(unused, draw.randint(shortest, longest)))

    arrivals, now = [], 0.0
    for prompt in itertools.islice(WORKLOADS[name](text, draw), requests):
        arrivals.append(Arrival(now, len(prompt), prompt))
        now += 1000 * draw.expovariate(1 / MEAN_GAP_SECONDS)
    return Trace(arrivals, tokens_per_id=1)
