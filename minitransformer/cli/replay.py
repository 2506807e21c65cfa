"""The `replay` command."""

import json
import os
from dataclasses import asdict
from datetime import datetime
from itertools import product
from pathlib import Path

from minitransformer.checkpoints.cache_size import CacheSize
from minitransformer.cli.terminal import new_table, notice, output, printable
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.logged_trace import trace_of
from minitransformer.traffic.records import read_text
from minitransformer.traffic.replay import Outcome, replay
from minitransformer.traffic.trace import MOONCAKE_BLOCK, Trace, is_a_trace, parse_trace
from minitransformer.traffic.units import (
    counted,
    parse_seconds,
    parse_tokens,
    show_bytes,
    show_seconds,
)
from minitransformer.traffic.workloads import WORKLOADS, workload

NO_LIMIT = ("unlimited", "none")


def load_trace(
    source: str, tokens_per_id: int, requests: int, seed: int, time_unit: str | None
) -> Trace:
    if source in WORKLOADS and not os.path.isfile(source):
        return workload(source, requests, seed)
    if source != "-" and not os.path.exists(source):
        raise ValueError(f"{source} is neither a file nor a workload: {', '.join(WORKLOADS)}")
    if is_a_trace(text := read_text(source)):
        return parse_trace(text, source, tokens_per_id, time_unit)
    try:
        if tokens_per_id != MOONCAKE_BLOCK or time_unit is not None:
            raise ValueError("a log takes neither --tokens-per-id nor --time-unit")
        return trace_of(parse_log(text))
    except ValueError as error:
        raise ValueError(
            f"{source} is no trace, since it has no hash_ids. Read as a log: {error}"
        ) from error


def run_replay(
    trace: Trace,
    capacities: list[str],
    ttls: list[str],
    index: str,
    replicas: int,
    route: str,
    name: str,
    size: CacheSize,
    as_json: bool,
    plot: Path | None,
) -> None:
    if plot and (plot.suffix not in (".png", ".svg", ".pdf") or not os.path.isdir(plot.parent)):
        raise ValueError(f"--plot must be a .png, .svg or .pdf in a folder that exists, not {plot}")
    sizes = [None if text in NO_LIMIT else parse_tokens(text) for text in capacities]
    lifetimes = [None if text in NO_LIMIT else parse_seconds(text) for text in ttls]
    if trace.is_unit_in_doubt and any(each is not None for each in lifetimes):
        raise ValueError(
            "this trace's times look like seconds, where Mooncake's are whole milliseconds, and "
            "the hit rate under a TTL depends on it: give --time-unit s, or --time-unit ms"
        )
    if not trace.has_times and any(each is not None for each in lifetimes):
        raise ValueError("this log has no timestamps, so a TTL cannot be replayed on it")
    for note in trace.notes:
        notice(f"{note}.")
    outcomes = [
        replay(trace, most, ttl, index, replicas, route) for ttl, most in product(lifetimes, sizes)
    ]
    bytes_per_token = size.bytes_per_token
    if as_json:
        rows = [
            asdict(each)
            | {
                "hit_rate": each.hit_rate,
                "replicas": replicas,
                "route": route,
                "busiest_over_mean": each.busiest_over_mean,
                "fixed_bytes": size.fixed_bytes,
                "bytes": each.tokens_needed * bytes_per_token,
            }
            for each in outcomes
        ]
        print(json.dumps(rows if len(rows) > 1 else rows[0], indent=1))
    else:
        _print_table(outcomes, bytes_per_token, name)
        if replicas > 1:
            output.print(
                f"{replicas:,} replicas, {route}. Capacity, most held and memory are for each one. "
                "Busiest / mean compares the tokens that they computed."
            )
        if size.fixed_bytes:
            fixed = show_bytes(size.fixed_bytes)
            output.print(f"Not counted: {fixed} of windows and states, wherever a hit may end.")
        if plot is None and len(outcomes) > 1:
            plot = Path(f"replay-{datetime.now():%Y%m%d-%H%M%S}.png")
    if plot is not None:
        from minitransformer.traffic.figures import hit_rate_figure

        try:
            hit_rate_figure(outcomes, bytes_per_token, name).savefig(plot)
        except OSError as error:
            raise ValueError(f"cannot write {plot}: {error.strerror}") from error
        notice(f"Wrote {plot}")


def _print_table(outcomes: list[Outcome], bytes_per_token: int, model: str) -> None:
    table = new_table("capacity", "TTL", "hit rate", "cached tokens", "most held", "memory")
    if has_replicas := len(outcomes[0].requests_by_replica) > 1:
        table.add_column("busiest / mean", justify="right")
    for each in outcomes:
        table.add_row(
            "unlimited" if each.capacity is None else f"{each.capacity:,}",
            "none" if each.ttl is None else show_seconds(each.ttl),
            f"{each.hit_rate:.2%}",
            f"{each.cached_tokens:,}",
            f"{each.peak_tokens:,}",
            show_bytes(each.tokens_needed * bytes_per_token),
            *([f"{each.busiest_over_mean:.2f}"] if has_replicas else []),
        )
    output.print(
        f"{counted(outcomes[0].requests, 'request')}, {outcomes[0].input_tokens:,} input tokens"
    )
    output.print(table)
    output.print(printable(f"Memory is for {model}: {bytes_per_token:,} bytes of KV per token."))
