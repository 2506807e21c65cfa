"""Usage stays true when a server with a store on disk stops and starts."""

import glob
import os
import time

import pytest

import minitransformer as mt
from minitransformer.server.running import LocalServer
from minitransformer.store.chunk_files import read_tokens
from tests.helpers import Clock, small_engine, small_model
from tests.serving import Sdks, claude, gpt, start_server, system_ending_at, user, wait_until
from tests.steps import watching


def read_by_a_new_server(folder, now, key="ours", idle=0):
    engine = small_engine(small_model(context_length=2048), ttl=None, directory=folder)
    (clock := Clock()).now = now
    server = LocalServer(engine, "tiny", clock=clock)
    server.clock = clock
    with watching(engine) as steps:
        usage = Sdks(server, key).send(claude(system=system_ending_at((1500, "5m"))))
    clock.now += idle
    server.stop()
    assert len(steps.prefilled()[0]) == usage.prompt - usage.read
    return usage.read


@pytest.mark.slow
def test_an_entry_outlives_the_server_but_not_its_lifetime_and_stays_its_owners(tmp_path):
    assert [read_by_a_new_server(tmp_path, now) for now in (0, 200, 490, 800)] == [0, 1500, 1500, 0]
    assert read_by_a_new_server(tmp_path, 810, key="theirs") == 0
    assert b"ours" not in b"".join(path.read_bytes() for path in tmp_path.glob("*/server.*"))


def test_an_entry_keeps_its_age_if_the_last_runs_clock_was_ahead(tmp_path):
    read_by_a_new_server(tmp_path, 9000, idle=301)
    assert [read_by_a_new_server(tmp_path, now, idle=5) for now in (100, 0)] == [0, 1500]


@pytest.mark.parametrize("pattern", ["*.safetensors", "server.json", "server.salt"])
def test_whatever_is_damaged_the_usage_says_that_it_missed(tmp_path, pattern):
    read_by_a_new_server(tmp_path, 0)
    next(tmp_path.rglob(pattern)).write_bytes(b"[")
    assert read_by_a_new_server(tmp_path, 1) == 0


def test_a_providers_prompt_leaves_the_disk_when_its_entry_expires(tmp_path):
    def tokens_on_disk():
        # The server deletes as we look, and `Path.rglob` fails if a folder goes meanwhile.
        names = glob.glob("**/*.safetensors", root_dir=tmp_path, recursive=True)
        return sum(len(read_tokens(tmp_path / name) or ()) for name in names)

    server = start_server(directory=tmp_path)
    sdks, brief = Sdks(server), {"store": False, "prompt_cache_retention": "in_memory"}
    sdks.send(claude(system=system_ending_at((1300, "1h"), (1800, "5m"))))
    assert tokens_on_disk() == 1800 + 1300 % 256  # the first entry ends in a file of its own
    sdks.send(gpt("gpt-4.1", user("x" * 1500), **brief))
    assert tokens_on_disk() > 1820 + 1024
    server.clock.now = 400  # with no further request
    wait_until(lambda: tokens_on_disk() == 1300)
    server.stop()
    for path in tmp_path.rglob("*.safetensors"):  # an hour passes with no server running
        os.utime(path, (time.time() - 3601,) * 2)
    mt.PrefixStore(directory=tmp_path)
    assert tokens_on_disk() == 0
