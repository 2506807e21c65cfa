"""The benchmarks that print ratios measure what they say. No time is judged here."""

import json
import sys

import pytest

from benchmarks import every_setting, versus_llama_cpp
from minitransformer.bench.workloads import DECODE_STEPS, random_tokens
from tests.helpers import small_engine
from tests.steps import watching

DESCRIBED = {"backends": "CPU", "model_n_params": 10, "model_size": 40, "model_type": "F16"}


def stand_in(path, answer):
    """A program that keeps its arguments in a file, and prints `answer`."""
    path.write_text(
        f"#!{sys.executable}\nimport sys\n"
        f"open({str(path) + '.said'!r}, 'w').write(' '.join(sys.argv))\nprint({answer!r})"
    )
    path.chmod(0o700)
    return path.with_suffix(".said")


def test_llama_cpp_is_asked_for_the_same_cases(tmp_path):
    peer = versus_llama_cpp.LlamaCpp(tmp_path / "llama-bench", tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="cannot run"):
        peer.describe()
    said = stand_in(peer.program, json.dumps({"avg_ns": 8e9}))
    assert peer.step(4000, 32, "on") == 8
    assert "-d 4000 -p 32 -n 0 -fa on" in said.read_text()
    assert peer.step(200, 1, "off") == 8 / DECODE_STEPS
    assert f"-d 200 -p 0 -n {DECODE_STEPS} -fa off" in said.read_text()
    said = stand_in(tmp_path / "llama-batched-bench", json.dumps({"t_tg": 4}))
    assert peer.batched_step(1000, True, "on") == 4 / DECODE_STEPS
    assert f"-npl 16 -npp 1000 -ntg {DECODE_STEPS} -pps" in said.read_text()
    stand_in(peer.program, "usage")
    with pytest.raises(ValueError, match="gave no result"):
        peer.describe()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"backends": "CUDA"}, "built for CUDA"),
        ({"model_n_params": 11}, "11 weights"),
        ({"model_size": 20}, "not in float32"),
    ],
)
def test_an_unfair_comparison_is_refused(change, reason):
    versus_llama_cpp.check_is_comparable(DESCRIBED, 10)
    with pytest.raises(ValueError, match=reason):
        versus_llama_cpp.check_is_comparable(DESCRIBED | change, 10)


def test_a_batch_is_timed_only_while_it_is_full():
    engine = small_engine()
    with watching(engine) as steps:
        versus_llama_cpp.batched_step(engine, [random_tokens(9, row) for row in range(3)])
    sizes = steps.batch_sizes()
    assert sizes[sizes.index(3) :][:DECODE_STEPS] == [3] * DECODE_STEPS


@pytest.mark.slow
@pytest.mark.parametrize("name", ["server", "disk", "dense, scan", "window of 512"])
def test_each_kind_of_setting_runs_and_gets_its_hits(name):
    with every_setting.output.capture() as printed:
        every_setting.compare("tiny", rounds=1, size=[100], setting=[name])
    assert f"{name}: " in printed.get()
