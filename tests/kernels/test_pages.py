"""Paged attention against the textbook's, on pages that are shuffled and partly full of NaN."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minitransformer.kernels.batched import (
    batch_shapes,
    batch_tables,
    batched_attention,
    plan_batch,
)
from minitransformer.kernels.tiled import paged_attention
from minitransformer.kernels.tuning import CPU, Tiling
from minitransformer.model.attention import causal_attention
from tests.helpers import assert_close

PAGE, PAGES, HEAD = 4, 40, 16
LOOP = replace(CPU, page_size=PAGE, key_tile=16, batch_sizes=(1, 8))
SPANS = replace(LOOP, spans=(64,))
TUNINGS = pytest.mark.parametrize("tuning", [LOOP, SPANS], ids=["loop", "spans"])
SHARED = [9, 2, 30, 4, 17]


def slots_of(pages, length):
    return np.array([pages[at // PAGE] * PAGE + at % PAGE for at in range(length)])


def queries_and_kv(sequences, num_queries):
    random = np.random.default_rng(0)
    kv = np.full((2, 2, PAGES * PAGE, HEAD), np.nan, np.float32)
    for sequence in sequences:
        slots = slots_of(*sequence)
        kv[:, :, slots] = random.standard_normal((2, 2, len(slots), HEAD))
    return random.standard_normal((2, 3, num_queries, HEAD)).astype(np.float32), kv


def tables_for(sequences, tuning, window=None):
    page_lists, lengths = zip(*sequences, strict=True)
    shape, pieces = plan_batch(page_lists, lengths, tuning)
    most_pages = max(map(len, page_lists))
    assert shape in batch_shapes(len(sequences), most_pages, tuning)
    return shape, batch_tables(shape, pieces, lengths, [window], most_pages, tuning)


@pytest.mark.parametrize("length", [7, 10, 15, 28])
def test_a_chunk(length):
    pages, positions = np.array([9, 2, 30, 4, 17, 0, 39, 5]), np.arange(length - 7, length)
    queries, kv = queries_and_kv([(pages, length)], 7)
    found = paged_attention(queries, *kv, positions, pages.reshape(4, 2), length, Tiling(8))
    assert_close(found, causal_attention(queries, *kv[:, :, slots_of(pages, length)]))


@pytest.mark.parametrize("window", [None, 6])
def test_a_chunk_by_halves_wherever_it_ends(window):
    pages = np.array([9, 2, 30, 4, 17, 0, 39, 5])
    for length in range(8, 33):
        queries, kv = queries_and_kv([(pages, length)], 8)
        inputs = np.arange(length - 8, length), pages.reshape(4, 2), length
        found = paged_attention(queries, *kv, *inputs, Tiling(8, by_halves=True), window)
        keys, values = np.nan_to_num(kv[:, :, slots_of(pages, 32)])
        assert_close(found, causal_attention(queries, keys, values, inputs[0], window=window))


@pytest.mark.slow
@TUNINGS
@pytest.mark.parametrize("window", [None, 6])
def test_a_batch_in_which_some_rows_share_more_than_others(tuning, window):
    sequences = [([*SHARED, 1], 22), ([*SHARED, 3, 8], 25), ([5, 6, 7], 12), ([0], 1)]
    sequences += [([*SHARED[:3], page], 13) for page in (10, 11, 12)]
    queries, kv = queries_and_kv(sequences, 8)
    positions = jnp.array([*(length - 1 for _, length in sequences), 0])
    tables = tables_for(sequences, tuning, window)[1]
    found = batched_attention(queries, *kv, positions, tables, window)
    for row, sequence in enumerate(sequences):
        own = kv[:, :, slots_of(*sequence)]
        assert_close(
            found[:, :, [row]], causal_attention(queries[:, :, [row]], *own, window=window)
        )


@TUNINGS
@given(
    paths=st.lists(st.lists(st.integers(0, 1), max_size=24), min_size=1, max_size=20),
    window=st.sampled_from([None, 1, 9, 50]),
)
def test_each_page_is_read_once_and_only_by_the_rows_that_have_it(tuning, paths, window):
    names = {}  # a page for each distinct prefix, and then one of the row's own
    lists = [
        [
            names.setdefault(key, len(names))
            for key in [*(tuple(path[: n + 1]) for n in range(len(path))), row]
        ]
        for row, path in enumerate(paths)
    ]
    shape, tables = tables_for([(pages, PAGE * len(pages)) for pages in lists], tuning, window)
    readers = {}
    for table in tables[window or 0]:
        for at in zip(*np.nonzero(table.ends), strict=True):
            assert table.num_turns is None or at[0] < table.num_turns
            for page in table.pages[at][: (table.ends[at] - table.starts[at]) // PAGE]:
                assert page not in readers
                readers[page] = set(table.rows[at]) - {shape.num_rows}
    for page, rows in readers.items():
        assert rows == {row for row, pages in enumerate(lists) if page in pages}
    for pages in lists:
        assert set(pages[-(window or 999) // PAGE :]) <= set(readers)
