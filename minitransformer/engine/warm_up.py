"""Compiling everything that requests will need, on steps that are all padding."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from minitransformer.engine.core import EngineCore
from minitransformer.engine.request import Options
from minitransformer.engine.sampling import Draw, logprobs_of, sample
from minitransformer.kernels.batched import batch_shapes
from minitransformer.model.flat import FlatModel, embed, run_blocks_in_place

WAYS_TO_SAMPLE = Options(), Options(temperature=1), Options(temperature=1, top_k=1)


def warm_up(core: EngineCore, model: FlatModel, capacity: int, batch_sizes: Sequence[int]) -> None:
    core.reserve(model, capacity)
    runner, tuning, caches = core.runner, core.runner.tuning, core.store.pool.layers
    # Each step's inputs, and how many of its tokens get logits.
    steps = [(runner.prefill_inputs(model, [], count), 1) for count in tuning.chunk_sizes] + [
        (runner.decode_inputs(model, [], shape), shape.num_rows)
        for count in batch_sizes
        for shape in batch_shapes(count, core.store.pages.needed_for(capacity), tuning)
    ]

    # One compilation keeps few cores busy, so the layers' programs are compiled side by side.
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        compiling = []
        for inputs, num_rows in steps:
            x, step = embed(model.ends, *inputs)
            states, groups = runner.states_of(model, [], num_rows), model.groups(tuning, len(x))
            one_of_each_kind = {tuple(model.structures[group]): group for group in groups}
            for group in one_of_each_kind.values():
                held = caches[group], model.read_only(group, caches, states)
                program = run_blocks_in_place.lower(model.blocks[group], x, step, *held)
                compiling.append(threads.submit(program.compile))
            logits = model.logits(x, None if num_rows == len(x) else np.zeros(num_rows, np.int32))
            for options in WAYS_TO_SAMPLE:
                tokens = sample(logits, [Draw(options, 0, 0)], branch=not tuning.runs_ahead)
            logprobs_of(logits, tokens).block_until_ready()
        core.store.warm_up()
        for each in compiling:
            each.result()
