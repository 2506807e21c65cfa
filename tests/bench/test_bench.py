"""The benchmarks' method and arithmetic. Clocks are fake here: no test judges a real time."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rich.console import Console

import minitransformer as mt
from minitransformer.bench import equivalence, plans, runner
from minitransformer.bench.fits import exponent_at_largest, fitted_crossover
from minitransformer.bench.plans import Plan, bytes_needed, plan_for
from minitransformer.bench.results import Check, read_result
from minitransformer.bench.roofline import floor
from minitransformer.bench.scaling import attention_as_in_prefill, check_flop_count, xla_flops
from minitransformer.bench.serving import Client, serve
from minitransformer.bench.summary import summary
from minitransformer.bench.timing import Seconds, Timer
from minitransformer.devices import free_bytes
from minitransformer.kernels.tuning import ACCELERATOR, CPU
from minitransformer.model import costs
from minitransformer.model.attention import causal_attention
from minitransformer.model.shapes import SHAPES
from tests.helpers import SMALL_PLAN, Clock, assert_close, small_engine, small_model
from tests.steps import watching

RECORDED = sorted((Path(__file__).parents[2] / "benchmarks/results").glob("*/result.json"))


def test_cases_take_turns_and_warm_ups_are_dropped():
    clock, order = Clock(), []
    durations = {"quick": iter([0.9, 0.3, 0.1, 0.2]), "slow": iter([5, 9, 6])}

    def case(name):
        order.append(name)
        clock.now += next(durations[name])

    timings = Timer(clock=clock).compare({name: partial(case, name) for name in durations})
    assert order == ["quick", *["quick", "slow"] * 3]
    quick, slow = timings.values()
    assert (quick.median, quick.fastest, quick.slowest) == pytest.approx((0.2, 0.1, 0.3))
    assert (slow.median, slow.samples, slow.compile_time) == (pytest.approx(6), 3, 0)


@pytest.mark.parametrize(("really_takes", "samples"), [(0.001, 30), (0.07, 5), (2, 3)])
def test_extra_rounds_are_bounded_by_the_time_really_spent(really_takes, samples):
    clock = Clock()

    def case():
        clock.now += really_takes
        return Seconds(0.001)

    assert Timer(clock=clock).time(case).samples == samples


def test_the_timer_waits_for_results():
    clock = Clock()

    class Pending:
        def block_until_ready(self):
            clock.now += 2

    assert Timer(clock=clock).time(Pending).median == 2


def test_a_call_that_compiles_is_not_a_sample():
    double, reported = jax.jit(lambda x: 2 * x), iter([100, 2, 2, 2])

    def case():
        double(np.ones(3))
        return Seconds(next(reported))

    timing = Timer(seconds_per_case=0).time(case)
    assert timing.slowest == 2
    assert timing.compile_time > 0
    with pytest.raises(ValueError, match="compiles on every call"):
        Timer().time(lambda: jax.jit(lambda x: 2 * x)(np.ones(3)))


def test_fits_recover_a_known_law():
    n = [256, 512, 1024, 2048, 4096]
    assert exponent_at_largest(n, [1e9, 1e9, *(3 * x**2 for x in n[2:])]) == pytest.approx(2)
    assert fitted_crossover(n, [3000 * x + x**2 for x in n]) == pytest.approx(3000)
    assert fitted_crossover(n, [x**0.5 for x in n]) is None


@pytest.mark.parametrize("length", [64, 4096])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_flop_count_agrees_with_xla(family, length):
    config = replace(SHAPES["15M"], family=family)
    assert 1 <= xla_flops(config, length) / costs.plain_pass_flops(config, length) < 1.02


def test_a_wrong_flop_count_is_caught(monkeypatch):
    assert check_flop_count(SHAPES["tiny"]).passed
    assert check_flop_count(SHAPES["15M"]).passed
    real = costs.attention_flops
    monkeypatch.setattr(costs, "attention_flops", lambda *size: real(*size) // 2)
    assert not check_flop_count(SHAPES["tiny"]).passed
    assert not check_flop_count(SHAPES["15M"]).passed


def test_counts():
    config = SHAPES["135M"]
    assert costs.causal_pairs(3, cached=2) == np.tri(5)[2:].sum()
    assert costs.crossover(config) == 6143
    attention = costs.attention_flops(config, costs.causal_pairs(6143))
    assert attention == 2 * 6143 * costs.layer_weights(config)
    assert floor(config, 0, 1, rate=1e30, bandwidth=1) == costs.weight_bytes(config) + 46_080
    assert floor(config, 5, 9, rate=1, bandwidth=1e30) == costs.step_flops(config, 9, 5)


def test_weight_bytes_match_the_matrices(model):
    matrices = [weight for weight in jax.tree.leaves(model) if weight.ndim == 2]
    assert costs.weight_bytes(model.config) == sum(weight.nbytes for weight in matrices)


@pytest.mark.parametrize(
    ("name", "weights"), [("15M", 15.3e6), ("135M", 134.5e6), ("1B", 1.236e9), ("8B", 8.03e9)]
)
def test_shapes_have_their_names_size(name, weights):
    assert costs.weight_bytes(SHAPES[name]) / 4 == pytest.approx(weights, rel=0.005)


@pytest.mark.parametrize("length", [100, 600])
def test_the_attention_that_is_timed_is_attention(length):
    random = np.random.default_rng(0)
    shapes = [(2, 3, length, 16), (2, length, 16), (2, length, 16)]
    arrays = [jnp.asarray(random.standard_normal(shape, np.float32)) for shape in shapes]
    assert_close(attention_as_in_prefill(*arrays, CPU), causal_attention(*arrays))


def device(platform, gigabytes=0, capability=None):
    memory = {"bytes_limit": 0.75e9 * gigabytes, "bytes_in_use": 0}  # JAX's share of it
    return Mock(platform=platform, compute_capability=capability, memory_stats=lambda: memory)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("device", "shapes", "dtype"),
    [
        pytest.param(device("cpu"), ("15M", "135M"), "float32", id="CPU"),
        pytest.param(device("gpu", 85, "9.0"), ("1B", "1B"), "bfloat16", id="H100"),
        pytest.param(device("gpu", 24, "8.9"), ("1B", "1B"), "bfloat16", id="L4"),
        pytest.param(device("gpu", 15.8, "7.5"), ("135M", "135M"), "float32", id="T4"),
        pytest.param(device("gpu", 6, "8.6"), ("135M", "135M"), "bfloat16", id="a laptop"),
        pytest.param(device("tpu", 16), ("1B", "1B"), "bfloat16", id="TPU"),
    ],
)
def test_plans_suit_their_device_and_fit_their_capacity(device, shapes, dtype, full):
    plan = plan_for(device, full=full)
    assert (plan.shape, plan.dtype) == (shapes[full], dtype)
    assert device.platform == "cpu" or bytes_needed(plan, ACCELERATOR) <= free_bytes(device)
    assert 4000 in plan.prefixes
    assert {32, 200} <= set(plan.suffixes)
    longest = (*plan.model_lengths, max(plan.prefixes) + max(plan.suffixes), *map(sum, plan.cases))
    assert max(*longest, max(plan.contexts) + 1) <= plan.capacity <= plan.config.context_length


def test_a_size_that_cannot_fit_is_refused_before_anything_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(plans, "free_bytes", lambda device: 24e9)
    with pytest.raises(ValueError, match=r"8B in float32 needs about \d+.* 24.0 GB are free"):
        runner.start_result(Plan(shape="8B"), tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_every_suite_writes_its_table_figure_and_json(tmp_path):
    suites = {name: suite for name, suite in runner.SUITES.items() if name != "equivalence"}
    folder = tmp_path / "run"
    result = runner.start_result(SMALL_PLAN, folder)
    assert runner.run_suites(suites, SMALL_PLAN, result, folder, Console()) == []
    assert result.passed
    assert read_result(folder / "result.json").suites == result.suites
    assert {"device", "versions", "commit"} <= set(result.environment)
    for name in suites:
        assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert f"## {name}" in (folder / "tables.md").read_text()
    hits = result.suites["prefix"].series("hit")
    assert [(hit.cached, hit.new) for hit in hits] == [(20, 5), (40, 5), (20, 9), (40, 9)]
    assert result.suites["scaling"].findings["attention_d_flops_exponent"] == pytest.approx(1)
    with pytest.raises(ValueError, match="cannot create"):
        runner.start_result(SMALL_PLAN, folder)
    paragraphs = summary(result).split("\n\n")
    assert len(paragraphs) == len(suites)
    assert all(text.endswith(".") and "_" not in text for text in paragraphs)


def test_a_static_batch_lets_nobody_join_until_all_have_ended():
    clients = [Client([number], reply) for number, reply in enumerate([2, 9, 2])]
    with watching(engine := small_engine()) as steps:
        serve(engine, clients, static_batch=2)
    assert [len(client.token_times) for client in clients] == [2, 9, 2]
    assert [step.is_prefill for step in steps[-3:]] == [False, True, False]
    assert steps[-2].tokens == [2]


@pytest.mark.slow
def test_equivalence_checks_pass_and_can_fail(monkeypatch):
    def verdicts():
        found = equivalence.differences(small_model())
        return [Check(name, value, equivalence.TOLERANCE).passed for name, value in found.items()]

    def forgetful_decode(model, token, cache, **options):
        return mt.decode(model, token, cache.truncated(int(cache.length) - 1), **options)

    assert verdicts() == [True, True, True, True]
    monkeypatch.setattr(equivalence, "decode", forgetful_decode)
    assert verdicts() == [True, False, True, True]
    assert not Check("NaN", equivalence.largest_difference([np.nan], [0]), None).passed


def test_recorded_results_open():
    assert RECORDED
    for path in RECORDED:
        result = read_result(path)
        assert result.passed
        assert set(runner.SUITES) <= set(result.suites)


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.parent.name)
def test_the_records_show_both_halves_of_n_squared_d(path):
    findings = read_result(path).suites["scaling"].findings
    assert 1.8 <= findings["attention_n_time_exponent"] <= 2.2
    assert 0.85 <= findings["attention_d_time_exponent"] <= 1.15


@pytest.mark.parametrize(
    ("content", "message"),
    [({"version": 2}, "version 2"), ({"version": 1}, "lacks 'suites'"), ([], "cannot read")],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "result.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        read_result(tmp_path / "result.json")
