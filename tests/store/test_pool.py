"""The pool: made once, as large as the device allows, and taking memory only as it is used."""

import jax
import psutil
import pytest

import minitransformer as mt
from minitransformer.bench.timing import compilations
from minitransformer.store import pool
from tests.helpers import TOKEN_BYTES, assert_equals_cold, random_tokens, small_engine, small_model

P = random_tokens(40)


@pytest.mark.slow
def test_nothing_compiles_as_the_store_fills():
    model = small_model(num_layers=1, num_kv_heads=4, head_width=512)  # half a MiB to a page
    engine = small_engine(model, capacity=32, max_bytes=2**27)
    engine.warm([257] * 32)
    with compilations() as compiled:
        for number in range(256):
            engine.warm([number] * 32)
    assert (compiled, engine.store.stats().bytes) == ([], 2**27)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator's pool is taken at once")
@pytest.mark.parametrize("kv_dtype", [None, "bfloat16"])
def test_a_cpus_pool_is_written_in_place_and_its_unused_part_takes_no_memory(kv_dtype):
    engine = small_engine(small_model(kv_dtype=kv_dtype), max_bytes=2**31)
    before = psutil.Process().memory_info().rss
    engine.generate(P, 2)
    assert_equals_cold(engine, P, 39)
    assert psutil.Process().memory_info().rss - before < engine.store.stats().allocated_bytes / 4


@pytest.mark.slow
def test_an_engine_with_a_larger_capacity_enlarges_it_and_nothing_is_lost():
    short = small_engine(small_model(context_length=32_768), capacity=64)
    expected, stream = short.generate(P, 8), short.stream(P, 8)
    next(stream)
    before = short.store.stats().allocated_bytes
    assert_equals_cold(mt.Engine(short.model, short.tokenizer, store=short.store), P, 39)
    assert short.store.stats().allocated_bytes > before
    assert stream.reply.tokens == expected.tokens


def test_a_budget_beyond_the_devices_memory_takes_what_is_free(monkeypatch, caplog):
    monkeypatch.setattr(pool, "free_bytes", lambda device: 5 * 2**20)
    engine = small_engine(max_bytes=2**50)
    assert [engine.generate(P, 1).cached_tokens for _ in range(2)] == [0, 39]
    assert (engine.store.stats().allocated_bytes, len(caplog.records)) == (2**22, 1)


def test_on_a_device_that_another_process_has_mostly_filled_it_takes_what_it_can_get(monkeypatch):
    def limited(num_slots, *others):
        if num_slots * TOKEN_BYTES > most:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return real(num_slots, *others)

    real, most, engine = pool._buffer, 0, small_engine(max_bytes=2**30)
    monkeypatch.setattr(pool, "_buffer", limited)
    with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
        engine.generate(P, 1)
    most = 2**22
    assert [engine.generate(P, 1).cached_tokens for _ in range(2)] == [0, 39]
    assert engine.store.stats().allocated_bytes == most
