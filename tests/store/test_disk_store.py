"""A store with a directory. A new store on the same folder stands for a new process."""

import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import minitransformer as mt
from tests.helpers import (
    TOKEN_BYTES,
    Clock,
    assert_identical,
    first_is_quick,
    random_tokens,
    run,
    small_engine,
    small_model,
)

PROMPT = random_tokens(600)  # two whole chunks, and a part of one
FILE_BYTES = 256 * (TOKEN_BYTES + 4) + 512
model_with = cache(small_model)


def started(folder, model=None, **options):
    return small_engine(model or model_with(), capacity=1024, directory=folder, **options)


def hit(engine, prompt=PROMPT, **options):
    """The tokens reused, having checked that they made no difference."""
    reply = engine.generate(prompt, 1, **options)
    assert_identical(reply.logits, engine.generate(prompt, 1, use_cache=False).logits)
    return reply.cached_tokens


def files(folder):
    """Most recently used first, which for one prompt is from its head to its tail."""
    return sorted(folder.rglob("*.safetensors"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("kv_dtype", first_is_quick([None, "bfloat16", "int8"]))
def test_a_prefix_is_a_hit_in_the_next_run(tmp_path, kv_dtype):
    model = model_with(kv_dtype=kv_dtype)
    assert hit(started(tmp_path, model)) == 0
    engine = started(tmp_path, model)
    assert engine.store.peek(model, PROMPT) == 600
    assert [hit(engine), hit(engine)] == [599, 599]
    stats = engine.store.stats()
    assert (stats.disk_hits, stats.disk_read_tokens, stats.hits) == (1, 599, 1)
    assert stats.disk_bytes == sum(path.stat().st_size for path in files(tmp_path))


@pytest.mark.parametrize("index", [mt.RadixIndex, mt.BlockHashIndex])
def test_a_hit_ends_at_any_token_and_may_begin_in_memory(tmp_path, index):
    hit(started(tmp_path))
    engine = started(tmp_path, index=index())
    for end in (1, 70, 255, 256, 257, 590):
        assert hit(engine, [*PROMPT[:end], 256, 257]) == end
    assert hit(started(tmp_path), max_reused=300) == 300


def test_an_index_of_blocks_still_rounds_down_what_it_has_in_memory(tmp_path):
    engine = started(tmp_path, index=mt.BlockHashIndex(block_size=4))
    assert [hit(engine), hit(engine), hit(engine, max_reused=10)] == [0, 596, 8]


def test_a_run_that_names_no_budget_keeps_the_folders(tmp_path):
    budgets = [
        mt.PrefixStore(directory=tmp_path, disk_bytes=n).disk.max_bytes for n in (None, 2**40, None)
    ]
    assert budgets == [2**33, 2**40, 2**40]


def test_what_leaves_memory_is_found_on_disk(tmp_path):
    engine = started(tmp_path, max_bytes=100 * TOKEN_BYTES, ttl=5, clock=(clock := Clock()))
    assert [hit(engine), hit(engine, random_tokens(200, seed=1)), hit(engine)] == [0, 0, 599]
    clock.now = 6
    assert (engine.store.stats().tokens, hit(engine)) == (0, 599)
    engine.store.clear()
    assert (files(tmp_path), hit(engine)) == ([], 0)


def test_a_reply_is_kept_and_replaces_the_shorter_file(tmp_path):
    reply = started(tmp_path).generate(PROMPT[:20], 9)
    assert len(files(tmp_path)) == 1
    assert started(tmp_path).generate(PROMPT[:20] + reply.tokens, 1).cached_tokens == 28


def test_the_store_alone(tmp_path):
    model, empty = model_with(), mt.KVCache.empty(model_with().config, 1024)
    _, full = mt.prefill(model, PROMPT, empty)
    mt.PrefixStore(max_bytes=50 * TOKEN_BYTES, directory=tmp_path).write(model, PROMPT, full)
    found = mt.PrefixStore(directory=str(tmp_path)).read(model, PROMPT[:400], empty)
    assert found.length == 400
    assert (np.array(found.keys)[:, :, :400] == np.array(full.keys)[:, :, :400]).all()


def test_other_weights_and_namespaces_miss_and_nothing_is_readable_by_others(tmp_path):
    folder, name = tmp_path / "store", "../../outside\0/é\ud800"
    assert hit(started(folder), namespace=name) == 0
    assert hit(started(folder)) == 0
    assert hit(started(folder, model_with(seed=1)), namespace=name) == 0
    assert hit(started(folder), namespace=name) == 599
    assert list(tmp_path.iterdir()) == [folder]
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")} == {0o600, 0o700}
    started(tmp_path / "unused").generate(PROMPT, 1, use_cache=False)
    assert files(tmp_path / "unused") == []


def flip(offset):
    def damage(path, other):
        content = bytearray(path.read_bytes())
        content[offset] ^= 1
        path.write_bytes(content)

    return damage


DAMAGE = {
    "empty": lambda path, other: path.write_bytes(b""),
    "cut short": lambda path, other: os.truncate(path, 5000),
    "a bit of its KV": flip(-9000),
    "a bit of its tokens": flip(400),
    "a bit of its header": flip(40),
    "its header's length": flip(6),
    "another chunk": lambda path, other: shutil.copy(other, path),
    "never renamed": lambda path, other: path.rename(path.with_suffix(".abc.partial")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, damage):
    hit(started(tmp_path))
    first, second, _ = files(tmp_path)
    DAMAGE[damage](second, first)
    assert [hit(started(tmp_path)), hit(started(tmp_path))] == [256, 599]


def test_a_full_disk_loses_only_what_did_not_fit(tmp_path, monkeypatch):
    hit(started(tmp_path), PROMPT[:256])

    def fail(*paths):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail)
        engine = started(tmp_path)
        assert [hit(engine), hit(engine)] == [256, 599]
    assert list(tmp_path.rglob("*.partial")) == []
    assert hit(started(tmp_path)) == 256


def test_a_folder_that_is_deleted_while_in_use_is_made_again(tmp_path):
    hit(engine := started(tmp_path / "store"))
    shutil.rmtree(tmp_path / "store")
    assert hit(engine) == 599
    assert hit(started(tmp_path / "store")) == 599


def test_the_least_recently_used_goes_first_and_a_tail_before_its_head(tmp_path):
    engine = started(tmp_path, disk_bytes=int(4.5 * FILE_BYTES))
    first, second, third = (random_tokens(n, seed) for seed, n in enumerate([512, 512, 256]))
    hit(engine, first), hit(engine, second), hit(engine, first, max_stored=0), hit(engine, third)
    store = mt.PrefixStore(directory=tmp_path)
    assert [store.peek(engine.model, each) for each in (first, second, third)] == [512, 256, 256]
    hit(small := started(tmp_path, disk_bytes=FILE_BYTES), PROMPT[::-1])
    assert FILE_BYTES - 512 < small.store.stats().disk_bytes <= FILE_BYTES


def test_a_lifetime_and_that_only_its_own_files_are_deleted(tmp_path):
    hit(started(tmp_path))
    beside = files(tmp_path)[0].parent
    (abandoned := files(tmp_path)[0].with_suffix(".abc.partial")).write_bytes(b"half")
    others = [tmp_path / "notes.txt", beside.parent / "model.safetensors", beside / "a.safetensors"]
    for path in others:
        path.write_bytes(b"mine")
    for path in tmp_path.rglob("*"):
        os.utime(path, (time.time() - 4000,) * 2)
    assert started(tmp_path, disk_ttl=5000).store.peek(model_with(), PROMPT) == 600
    assert not abandoned.exists()
    engine = started(tmp_path, disk_ttl=3000)
    assert hit(engine) == 0
    engine.store.clear()
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(others)


def test_two_stores_that_evict_each_others_files(tmp_path):
    def churn(seed):
        engine = started(tmp_path, max_bytes=40 * TOKEN_BYTES, disk_bytes=4 * FILE_BYTES)
        for number in np.random.default_rng(seed).integers(0, 3, 15):
            hit(engine, random_tokens(520, number))
        return engine.store.stats().disk_hits

    with ThreadPoolExecutor() as threads:
        assert all(threads.map(churn, [0, 1]))


@pytest.mark.slow
def test_the_command_in_two_processes_at_once_and_then_a_third(tmp_path):
    def generate(_):
        return run("generate", "x" * 300, "--model", "tiny", "--store-dir", str(tmp_path))

    with ThreadPoolExecutor() as threads:
        results = [*threads.map(generate, range(2)), generate(2)]
    assert {(status, reply) for status, reply, _ in results} == {(0, results[0][1])}
    assert "299 cached" in results[2][2]


def test_a_folder_that_cannot_be_used_is_refused(tmp_path):
    (file := tmp_path / "file").write_text("")
    for directory in (file, file / "below", "", 5, "~nobody-at-all/store"):
        with pytest.raises(ValueError, match=r"cannot keep a private store|must be a folder"):
            mt.PrefixStore(directory=directory)
