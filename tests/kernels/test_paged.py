"""Paged attention against the textbook's, on pages that are shuffled and partly full of NaN."""

import jax.numpy as jnp
import numpy as np
import pytest

from minitransformer.kernels.paged import page_table, paged_attention
from minitransformer.kernels.tuning import Reading
from minitransformer.model.attention import causal_attention
from tests.helpers import assert_close

PAGE, TILE, PAGES, HEAD = 4, 8, 40, 16
LOOP, SPAN, TILED_SPAN = Reading(TILE), Reading(64, 64), Reading(16, 64)


def slots_of(pages, length):
    return np.array([pages[at // PAGE] * PAGE + at % PAGE for at in range(length)])


def check(leases, new_tokens, rows, reading=LOOP):
    random = np.random.default_rng(0)
    kv = np.full((2, 2, PAGES * PAGE, HEAD), np.nan, np.float32)
    for pages, length in leases:
        slots = slots_of(pages, length + new_tokens)
        kv[:, :, slots] = random.standard_normal((2, 2, len(slots), HEAD))
    queries = random.standard_normal((2, 3, rows * new_tokens, HEAD)).astype(np.float32)
    positions = np.zeros((rows, new_tokens), np.int32)
    positions[: len(leases)] = [np.arange(length, length + new_tokens) for _, length in leases]
    table = page_table(leases, new_tokens, rows, PAGES, PAGE, reading)
    found = paged_attention(queries, *kv, positions.ravel(), table, PAGE, reading)
    for row, (pages, length) in enumerate(leases):
        own, end = slice(row * new_tokens, (row + 1) * new_tokens), length + new_tokens
        keys, values = kv[:, :, slots_of(pages, end)]
        expected = causal_attention(
            queries[:, :, own], keys, values, positions[row], jnp.arange(end)
        )
        assert_close(found[:, :, own], expected)
    return table


@pytest.mark.parametrize("length", [0, 3, 8, 21])
def test_a_chunk(length):
    check([([9, 2, 30, 4, 17, 0, 39, 5], length)], new_tokens=7, rows=1)


def test_a_batch_reads_its_shared_pages_once():
    shared = [9, 2, 30, 4, 17]
    table = check([([*shared, 1], 22), ([*shared, 3, 8], 24), ([*shared[:3], 7], 13)], 1, rows=4)
    assert ((table.filled > 0).sum(), table.open_tiles, table.num_tiles) == (9, 1, 5)


@pytest.mark.parametrize("reading", [LOOP, SPAN, TILED_SPAN])
def test_a_batch_that_shares_nothing(reading):
    assert check([([5, 6, 7], 11), ([0], 0), ([3, 2, 1], 8)], 1, 3, reading).open_tiles == 0
