"""Ctrl-C at any line, a fault in a step, and a store that is dropped."""

import gc
import os
import sys
import threading
from itertools import count

import pytest

import minitransformer as mt
from minitransformer.model import flat
from tests.helpers import (
    TOKEN_BYTES,
    assert_equals_cold,
    python,
    random_tokens,
    small_engine,
    small_model,
)
from tests.serving import wait_until
from tests.steps import running_with

P = random_tokens(40, 1)
DOORS = ("engine.py", "thread.py", "queues.py", "prefix_store.py", "reply.py")


def interrupt_at(line_number, action):
    """The KeyboardInterrupt, or None if the action has fewer lines than that."""
    lines = count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(DOORS):
            return None
        if event == "line" and next(lines) == line_number:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(None)
    return None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["generate", "stream", "generate_many", "clear", "write", "read"])
def test_after_ctrl_c_at_any_line_the_next_call_works(name):
    engine = small_engine(max_bytes=60 * TOKEN_BYTES)
    cache = mt.prefill(engine.model, P, mt.KVCache.empty(engine.model.config, 64))[1]
    action = {
        "generate": lambda: engine.generate(P, 3),
        "stream": lambda: list(engine.stream(P, 3)),
        "generate_many": lambda: engine.generate_many([P, P[:9]], 3, batch_size=1),
        "clear": engine.store.clear,
        "write": lambda: engine.store.write(engine.model, P, cache),
        "read": lambda: engine.store.read(engine.model, P, cache),
    }[name]
    kept = []  # as a notebook keeps a traceback, and with it every frame
    while interrupt := interrupt_at(len(kept), action):
        kept.append(interrupt)
        engine.warm(P)
        assert_equals_cold(engine, [*P, 0], 40, 1, max_stored=0)
        assert engine.store.stats().tokens <= 60
    assert len(kept) > 5
    engine.generate(P, 9, use_cache=False)  # outlasts whatever was left running
    engine.store.clear()
    assert engine.store.stats().used_bytes == 0


def test_a_fault_in_a_step_reaches_the_caller_and_the_next_call_is_right():
    engine = small_engine()
    engine.warm(P)

    def wrap(run):
        def failing(batch):
            run(batch)
            raise MemoryError("no room on the device")

        return failing

    with running_with(engine, wrap), pytest.raises(MemoryError, match="no room"):
        engine.generate_many([P, P], 3, batch_size=1)
    assert engine.store.stats().used_bytes == 0
    assert_equals_cold(engine, P, 0)
    assert_equals_cold(engine, P, 39)


def test_a_step_that_loses_the_pool_empties_the_store_and_the_next_call_is_right(monkeypatch):
    def failing(blocks, x, step, caches, read_only):
        caches[0].keys.delete()  # as when a program fails that it was donated to
        raise MemoryError("no room on the device")

    (engine := small_engine()).warm(P)
    with monkeypatch.context() as patch:
        patch.setattr(flat, "run_blocks_in_place", failing)
        with pytest.raises(MemoryError, match="no room"):
            engine.generate(P, 3)
    assert_equals_cold(engine, P, 0)


def test_an_error_that_nobody_waits_for_is_logged_and_harms_nobody(caplog):
    engine = small_engine()
    engine.store.thread.post(lambda: 1 / 0)
    engine.submit(engine.request(P, 1), lambda event: {}["missing"])
    assert_equals_cold(engine, P, 39)
    assert {record.exc_info[0] for record in caplog.records} == {ZeroDivisionError, KeyError}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_stream_that_is_read_after_a_fork_gives_an_error():
    program = """
import os, minitransformer as mt
next(stream := mt.Engine.load("tiny").stream("hi", 9))
if os.fork():
    os.wait()
else:
    try:
        next(stream)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
"""
    assert "the store's thread has ended" in python("-c", program, timeout=120)[1]


def test_a_model_that_cannot_run_harms_nobody_who_shares_its_store():
    engine, broken = small_engine(), small_model()
    broken.blocks[0].output.weight.set_value(broken.blocks[0].output.weight[:, :5])
    expected, stream = engine.generate(P, 8), engine.stream(P, 8)
    next(stream)
    with pytest.raises((TypeError, ValueError)):
        mt.Engine(broken, engine.tokenizer, store=engine.store).generate(P)
    assert stream.reply.tokens == expected.tokens
    assert_equals_cold(engine, P, 39)


def test_a_store_whose_clock_refers_to_its_owner_can_be_collected():
    before, owner = set(threading.enumerate()), []
    owner.append(small_engine(clock=owner.__len__))
    (thread,) = set(threading.enumerate()) - before
    owner[0].generate(P, 1)
    del owner
    wait_until(lambda: gc.collect() >= 0 and not thread.is_alive())


def test_a_dropped_engine_takes_its_thread_and_its_pool_with_it():
    before = set(threading.enumerate())
    engine = small_engine()
    (thread,) = set(threading.enumerate()) - before
    gc.disable()  # a gigabyte must not have to wait for the collector
    try:
        engine.generate_many([P, P], 2)
        next(engine.stream(P, 5))
        del engine
        thread.join(60)
    finally:
        gc.enable()
    assert not thread.is_alive()


@pytest.mark.slow
def test_a_program_can_end_in_the_middle_of_a_reply_and_a_later_call_does_not_hang():
    program = (
        "import atexit; atexit.register(lambda: next(engine.stream('too late')));"
        "import minitransformer as mt; engine = mt.Engine.load('tiny', capacity=9000);"
        "stream = engine.stream('hi', 8000); next(stream); "
        "engine.submit(engine.request('a', 8000), id)"
    )
    code, _, errors = python("-c", program)
    assert (code, errors.count("Traceback")) == (0, 1)
    assert errors.strip().endswith("the store's thread has ended, as it does at exit and in a fork")
