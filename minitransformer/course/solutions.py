"""The exercises' solutions. In a lesson, `solution(name)` shows one."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Array, Float

import minitransformer as mt
from minitransformer import survey
from minitransformer.providers.raw import Json


def causal_attention(
    queries: Float[np.ndarray, "T H"],
    keys: Float[np.ndarray, "T H"],
    values: Float[np.ndarray, "T H"],
) -> Float[np.ndarray, "T H"]:
    scores = queries @ keys.T / np.sqrt(queries.shape[1])
    scores = np.where(np.tri(len(queries), dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) @ values


def count_weights(config: mt.Config) -> int:
    heads = 2 * config.num_heads + 2 * config.num_kv_heads  # query and output; key and value
    matrices = config.width * (heads * config.head_width + 3 * config.mlp_width)
    norms = 2 * config.width
    tables = 1 if config.tied_embeddings else 2
    ends = (tables * config.vocab_size + 1) * config.width  # with the final norm
    return config.num_layers * (matrices + norms) + ends


def flops(n: int, d: int, weights: int) -> int:
    pairs = n * (n + 1) // 2
    return 2 * n * weights + 4 * d * pairs


def crossover(d: int, weights: int) -> float:
    # 4d · n(n + 1)/2 = 2n · weights, and both sides divide by 2n.
    return weights / d - 1


def decode_step(
    query: Float[np.ndarray, "H"],
    key: Float[np.ndarray, "H"],
    value: Float[np.ndarray, "H"],
    keys: Float[np.ndarray, "S H"],
    values: Float[np.ndarray, "S H"],
) -> tuple[Float[np.ndarray, "H"], Float[np.ndarray, "S+1 H"], Float[np.ndarray, "S+1 H"]]:
    keys, values = np.vstack([keys, key]), np.vstack([values, value])  # first: it sees itself
    scores = keys @ query / np.sqrt(len(query))
    weights = np.exp(scores - scores.max())
    return weights / weights.sum() @ values, keys, values


def kv_bytes(config: mt.Config, tokens: int) -> int:
    numbers = 2 * config.num_layers * config.num_kv_heads * config.head_width
    return tokens * numbers * (4 if config.dtype == "float32" else 2)


def reusable_length(stored: Sequence[int], prompt: Sequence[int]) -> int:
    most = min(len(stored), len(prompt) - 1)  # the last token is run, to get its logits
    length = 0
    while length < most and stored[length] == prompt[length]:
        length += 1
    return length


def resume_prefill(
    model: mt.Transformer, tokens: Sequence[int], cache: mt.KVCache, shared: int
) -> Float[Array, "V"]:
    split = min(shared, len(tokens) - 1)
    logits, _ = mt.prefill(model, tokens[split:], cache.truncated(split))
    return logits


def test_resume(resume: Callable[..., Array], plain: Callable[..., Array]) -> None:
    tokens = list(range(30, 50))
    for split in range(len(tokens)):  # some bugs hide at some splits
        assert np.abs(resume(tokens, split) - plain(tokens)).max() < 1e-4


def match(table: list[tuple[int, ...]], tokens: list[int], block_size: int) -> int:
    length = 0
    while length + block_size <= len(tokens) and tuple(tokens[: length + block_size]) in table:
        length += block_size
    return length


def insert(
    table: list[tuple[int, ...]], tokens: list[int], block_size: int, capacity: int
) -> list[tuple[int, ...]]:
    names = [tuple(tokens[:end]) for end in range(block_size, len(tokens) + 1, block_size)]
    others = [name for name in table if name not in names]
    return (others + names[::-1])[-capacity:]  # the start goes last, so it is evicted last


def pages_needed(prompts: list[list[int]], page_size: int) -> int:
    full = [  # a page is known by the whole prefix that it ends
        tuple(prompt[:end])
        for prompt in prompts
        for end in range(page_size, len(prompt) + 1, page_size)
    ]
    part_full = sum(len(prompt) % page_size > 0 for prompt in prompts)
    return len(set(full)) + part_full


def slots_to_keep(length: int, sinks: int, window: int) -> list[int]:
    return [slot for slot in range(length) if slot < sinks or slot >= length - window]


def resume_point(checkpoints: list[int], shared: int, length: int) -> int:
    usable = [each for each in checkpoints if each <= min(shared, length - 1)]
    return max(usable, default=0)


def build_request(answers: dict[str, str], time: str, tools: list[Json]) -> Json:
    fixed, own = survey.FORM.fixed_first(answers, marker="1h")  # the gaps are over five minutes
    clock = {"type": "text", "text": f"It is {time}."}
    return {
        "model": "claude-sonnet-5-5",
        "max_tokens": 100,
        "tools": sorted(tools, key=lambda tool: tool["name"]),
        "system": survey.HANDBOOK,
        "messages": [{"role": "user", "content": [fixed, own, clock]}],
    }


def break_even_hit_rate(write: float, read: float) -> float:
    # h · read + (1 - h) · write = 1
    return (write - 1) / (write - read)
