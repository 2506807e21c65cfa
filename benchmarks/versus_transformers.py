"""minitransformer against transformers: the same weights, dtype and cores, taking turns.

Ours runs through the Engine. Theirs is called directly, which spares it `generate`'s overhead,
with SDPA attention and logits for the last token only. For a hit it deep-copies a prefilled
cache, as its guide to cache strategies does, since a run changes the cache that it is given.
"""

import copy
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import torch
import transformers

from minitransformer.bench.environment import usable_cores
from minitransformer.bench.equivalence import largest_difference
from minitransformer.bench.plans import Plan
from minitransformer.bench.results import Check, SuiteResult
from minitransformer.bench.timing import Seconds, Timer
from minitransformer.bench.workloads import (
    DECODE_STEPS,
    Hits,
    bench_engine,
    engine_case,
    random_tokens,
    step_measurement,
)
from minitransformer.checkpoints.weights import named_parameters
from minitransformer.engine.engine import Engine
from minitransformer.model.transformer import Transformer


def torch_device() -> str:
    backend = jax.default_backend()
    if backend != "cpu" and not (backend == "gpu" and torch.cuda.is_available()):
        raise ValueError(f"JAX runs on a {backend} that PyTorch cannot use: pass --no-transformers")
    return "cpu" if backend == "cpu" else "cuda"


def run(model: Transformer, plan: Plan, timer: Timer) -> SuiteResult:
    torch.set_num_threads(usable_cores())  # JAX uses them all
    timer.progress("preparing both libraries")
    engine, peer = bench_engine(model, plan.capacity), Peer(llama_like(model))
    engine.warm_up(batches=False)
    hits = Hits(engine, max(cached for cached, _ in plan.cases))
    cases: dict[tuple[str, int, int], Callable[[], object]] = {}
    for cached, new in plan.cases:
        ours, theirs = ("minitransformer", cached, new), ("transformers", cached, new)
        cases[ours] = engine_case(hits, cached, new)
        if cached == 0:
            cases[theirs] = partial(peer.next_token, random_tokens(new), None)
        elif new == 1:
            cases[theirs] = partial(peer.decode, peer.prefilled(cached))
        else:
            cases[theirs] = partial(peer.hit, random_tokens(new), peer.prefilled(cached))
    timings = timer.compare(cases, "against transformers")
    measurements = [
        step_measurement(series, model.config, cached, new, timing)
        for (series, cached, new), timing in timings.items()
    ]
    return SuiteResult(measurements, checks=[same_model(engine, peer)])


def llama_like(model: Transformer) -> torch.nn.Module:
    """A transformers Llama that has our model's weights."""
    config = model.config
    settings = transformers.LlamaConfig(
        vocab_size=config.vocab_size,
        max_position_embeddings=config.context_length,
        num_hidden_layers=config.num_layers,
        hidden_size=config.width,
        intermediate_size=config.mlp_width,
        num_attention_heads=config.num_heads,
        num_key_value_heads=config.num_kv_heads,
        head_dim=config.head_width,
        rms_norm_eps=config.norm_epsilon,
        rope_parameters={"rope_type": "default", "rope_theta": config.rope_base},
        tie_word_embeddings=config.tied_embeddings,
    )
    with torch.device(torch_device()):
        theirs = transformers.AutoModelForCausalLM.from_config(
            settings, dtype=getattr(torch, config.dtype), attn_implementation="sdpa"
        )
    ours = named_parameters(model)
    for name, weight in theirs.named_parameters():
        weight.data.copy_(
            torch.from_numpy(np.array(ours[name.removeprefix("model.")][...], np.float32))
        )
    return theirs


class Peer:
    def __init__(self, model: torch.nn.Module) -> None:
        self.device = torch_device()
        self.model = model.to(self.device).eval()

    @torch.inference_mode()
    def logits(self, tokens: list[int], cache: transformers.Cache | None) -> torch.Tensor:
        ids = torch.tensor([tokens], device=self.device)
        # The cache goes by position, since its keyword depends on transformers' version.
        return self.model(ids, None, None, cache, logits_to_keep=1).logits[0, -1]

    def next_token(self, tokens: list[int], cache: transformers.Cache | None) -> int:
        return int(self.logits(tokens, cache).argmax())  # int() waits for the device

    def prefilled(self, length: int) -> transformers.Cache:
        cache = transformers.DynamicCache(config=self.model.config)
        self.next_token(random_tokens(length), cache)
        return cache

    def hit(self, suffix: list[int], prefix: transformers.Cache) -> int:
        return self.next_token(suffix, copy.deepcopy(prefix))

    def decode(self, context: transformers.Cache) -> Seconds:
        cache = copy.deepcopy(context)
        token = self.next_token([0], cache)  # untimed, as ours is
        started = time.perf_counter()
        for _ in range(DECODE_STEPS):
            token = self.next_token([token], cache)
        return Seconds((time.perf_counter() - started) / DECODE_STEPS)


def same_model(engine: Engine, peer: Peer) -> Check:
    """Theirs resumes from a cache here, which shows that its hits do use one."""
    tokens = random_tokens(200) + random_tokens(56, seed=1)
    ours = engine.generate(tokens, 1, use_cache=False).logits
    difference = largest_difference(
        ours, peer.logits(tokens[200:], peer.prefilled(200)).float().cpu()
    )
    bound = 1e-3 if engine.model.config.dtype == "float32" else None
    return Check("logits of 256 tokens against transformers", difference, bound)
