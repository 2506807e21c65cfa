"""The commands and their options."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

import minitransformer as mt
from minitransformer.cli import capstone
from minitransformer.cli.terminal import notice, print_stream, run_command
from minitransformer.devices import share_the_gpu

app = typer.Typer(
    help="See how attention, the KV cache and prompt caching work, on a real model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(capstone.app, name="capstone")

Model = Annotated[str, typer.Option(help="A Hugging Face id, a folder, or 'tiny' (no download).")]
Capacity = Annotated[
    int | None,
    typer.Option(help="Most tokens in prompt plus reply. Default: the context, to 1 GiB."),
]
Dtype = Annotated[str, typer.Option(help="float32, or bfloat16 for half the memory.")]
KvDtype = Annotated[str | None, typer.Option(help="bfloat16 or int8, for a smaller cache.")]
StoreDir = Annotated[Path | None, typer.Option(help="Also keep KV here, for later runs.")]
DiskMb = Annotated[
    int | None,
    typer.Option(min=1, help="Room in --store-dir, in MiB. Default: as before, or 8,192."),
]
MaxNewTokens = Annotated[int, typer.Option(help="Most tokens in a reply.")]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens.")]
TopP = Annotated[float, typer.Option(help="Sample within this much probability.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Stop = Annotated[list[str] | None, typer.Option(help="End the reply at this text. Repeatable.")]


@app.command()
def demo(model: Model = mt.DEFAULT_MODEL) -> None:
    """Send one survey for several people in two layouts, and see what is reused."""
    from minitransformer.cli.demo import run_demo

    run_demo(model)


@app.command()
def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - for standard input.")],
    model: Model = mt.DEFAULT_MODEL,
    max_new_tokens: MaxNewTokens = 64,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = None,
    stop: Stop = None,
    capacity: Capacity = None,
    dtype: Dtype = "float32",
    kv_dtype: KvDtype = None,
    store_dir: StoreDir = None,
    disk_mb: DiskMb = None,
) -> None:
    """Continue a text, with no chat template."""
    from minitransformer.checkpoints.tokenizer import MAX_CHARACTERS
    from minitransformer.cli.loading import load_engine

    text = _standard_input().read(MAX_CHARACTERS + 1) if prompt == "-" else prompt
    engine = load_engine(
        model, store_dir, disk_mb, capacity=capacity, dtype=dtype, kv_dtype=kv_dtype
    )
    stream = engine.stream(
        text,
        max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop or (),
    )
    reply = print_stream(stream, first_token_note=", compiling included")
    if not reply.text.strip() and engine.tokenizer.chat_template is not None:
        notice(
            "The model added nothing: this command only continues a text. To ask it, use `chat`."
        )


@app.command()
def chat(
    model: Model = mt.DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_new_tokens: MaxNewTokens = 256,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = None,
    stop: Stop = None,
    capacity: Capacity = None,
    dtype: Dtype = "float32",
    kv_dtype: KvDtype = None,
    store_dir: StoreDir = None,
    disk_mb: DiskMb = None,
) -> None:
    """Talk with a model, and see the cached and new tokens of each turn."""
    from minitransformer.cli.chat import run_chat
    from minitransformer.cli.loading import load_engine

    run_chat(
        load_engine(model, store_dir, disk_mb, capacity=capacity, dtype=dtype, kv_dtype=kv_dtype),
        system,
        _standard_input(),
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop or (),
    )


@app.command()
def bench(
    suite: Annotated[
        str,
        typer.Argument(
            help="scaling, prefix, decode, roofline, throughput, serving, equivalence or all."
        ),
    ],
    full: Annotated[
        bool, typer.Option("--full/--quick", help="Quick takes about a minute a suite.")
    ] = False,
    shape: Annotated[
        str | None, typer.Option(help="tiny, 15M, 135M, 1B or 8B. Default: by device.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="float32 or bfloat16. Default: by device.")
    ] = None,
    out: Annotated[Path, typer.Option(help="Each run gets a new folder in this one.")] = Path(
        "bench-results"
    ),
) -> None:
    """Time this device with random weights, and write a table, a figure and a JSON file."""
    from minitransformer.cli.bench import run_bench

    run_bench(suite, full, shape, dtype, out)


@app.command()
def replay(
    trace: Annotated[
        str,
        typer.Argument(
            help="A log that explain reads, a trace in Mooncake's format, - for standard input, or "
            "a built-in workload: system-prompt, chat, documents or tenants."
        ),
    ],
    capacity: Annotated[
        list[str] | None,
        typer.Option(help="Tokens, such as 50000 or 3M. Repeatable. Default: unlimited."),
    ] = None,
    ttl: Annotated[
        list[str] | None, typer.Option(help="Seconds, or such as 5m. Repeatable. Default: none.")
    ] = None,
    index: Annotated[str, typer.Option(help="radix, or block for block hashes.")] = "radix",
    replicas: Annotated[int, typer.Option(help="Servers, each with that capacity.")] = 1,
    route: Annotated[
        str, typer.Option(help="How a replica is chosen: round-robin or cache-aware.")
    ] = "round-robin",
    model: Annotated[
        str, typer.Option(help="For the memory: 135M, 1B, 8B, a Hugging Face id or a folder.")
    ] = "8B",
    dtype: Annotated[str, typer.Option(help="Of the KV: float32, bfloat16 or int8.")] = "bfloat16",
    as_json: Json = False,
    plot: Annotated[
        Path | None, typer.Option(help="Where to draw. Default: a new file, if there are several.")
    ] = None,
    tokens_per_id: Annotated[int, typer.Option(help="The size of a trace's blocks.")] = 512,
    time_unit: Annotated[
        str | None, typer.Option(help="Of a trace's timestamps: ms, as in Mooncake's, or s.")
    ] = None,
    requests: Annotated[int, typer.Option(help="The length of a built-in workload.")] = 1000,
    seed: Annotated[int, typer.Option(help="Of a built-in workload.")] = 0,
) -> None:
    """Find the hit rate that a store of some size and lifetime would have on some traffic."""
    from minitransformer.checkpoints.cache_size import cache_size
    from minitransformer.cli.replay import load_trace, run_replay

    weight = cache_size(model, dtype)
    traffic = load_trace(trace, tokens_per_id, requests, seed, time_unit)
    capacities, ttls = capacity or ["none"], ttl or ["none"]
    name = f"{model} in {dtype}"
    run_replay(traffic, capacities, ttls, index, replicas, route, name, weight, as_json, plot)


@app.command()
def serve(
    model: Model = mt.DEFAULT_MODEL,
    port: Annotated[int, typer.Option(help="0 takes any that is free.")] = 8000,
    host: Annotated[
        str, typer.Option(help="Any key is accepted, so whoever can reach it can use it.")
    ] = "127.0.0.1",
    time_scale: Annotated[float, typer.Option(help="At 60, a minute passes each second.")] = 1,
    log: Annotated[Path | None, typer.Option(help="Append requests and responses here.")] = None,
    store_mb: Annotated[int, typer.Option(help="Memory for stored KV, in MiB.")] = 2048,
    capacity: Capacity = None,
    dtype: Dtype = "float32",
    kv_dtype: KvDtype = None,
    store_dir: StoreDir = None,
    disk_mb: DiskMb = None,
) -> None:
    """Serve Anthropic's and OpenAI's APIs from a local model, under their caching rules."""
    from minitransformer.cli.serve import run_server

    options = {"capacity": capacity, "dtype": dtype, "kv_dtype": kv_dtype}
    run_server(model, host, port, time_scale, log, store_mb, store_dir, disk_mb, options)


@app.command()
def size(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face id, a folder, a config.json, or 135M, 1B or 8B.")
    ],
    context: Annotated[
        str | None, typer.Option(help="Tokens in a sequence, as 32k. Default: its most, or 8k.")
    ] = None,
    memory: Annotated[str, typer.Option(help="What there is for KV, as 24GB.")] = "64GB",
    kv_dtype: Annotated[
        str, typer.Option("--kv-dtype", "--dtype", help="float32, bfloat16 or int8.")
    ] = "bfloat16",
    as_json: Json = False,
) -> None:
    """Say what a model's cache weighs, and how many sequences fit. It reads only config.json."""
    from minitransformer.cli.size import run_size

    run_size(model, context, memory, kv_dtype, as_json)


Price = Annotated[
    float | None,
    typer.Option(help="Dollars per million tokens.", rich_help_panel="Your own prices"),
]


@app.command()
def cost(
    prefix: Annotated[str, typer.Option(help="Tokens that every request starts with, as 8k.")],
    model: Annotated[
        list[str] | None, typer.Option(help="Repeat it to compare. Default: claude-sonnet-4-6.")
    ] = None,
    fresh: Annotated[str, typer.Option(help="Tokens of each prompt that are its own.")] = "0",
    output: Annotated[str, typer.Option(help="Tokens in each reply.")] = "0",
    grow: Annotated[
        str, typer.Option(help="Make it one conversation, which gains so many tokens each turn.")
    ] = "0",
    requests: Annotated[
        str | None, typer.Option(help="How many there are. Default: 1,000, or 20 with --grow.")
    ] = None,
    hit_rate: Annotated[float | None, typer.Option(help="The share that hit, as 0.95.")] = None,
    every: Annotated[str | None, typer.Option(help="Or the time between them, as 20m.")] = None,
    gaps: Annotated[str, typer.Option(help="fixed, random, or bursts.")] = "fixed",
    burst: Annotated[
        int | None, typer.Option(help="Requests in a burst; implies --gaps bursts. Default: 10.")
    ] = None,
    batch: Annotated[bool, typer.Option("--batch", help="At the Batch API's prices.")] = False,
    regional: Annotated[
        bool, typer.Option("--regional", help="At the prices of an endpoint in one region.")
    ] = False,
    as_json: Json = False,
    input_price: Price = None,
    output_price: Price = None,
    read_price: Price = None,
    write_price: Price = None,
    long_write_price: Price = None,
) -> None:
    """Price some traffic with no caching, with each lifetime, and with a keep-alive."""
    from minitransformer.cli.cost import run_cost
    from minitransformer.traffic.calculator import Pattern
    from minitransformer.traffic.units import parse_seconds, parse_tokens

    if burst is not None and gaps == "random":
        raise ValueError("--burst goes with --gaps bursts, not random")
    pattern = Pattern(
        prefix=parse_tokens(prefix),
        fresh=parse_tokens(fresh),
        output=parse_tokens(output),
        growth=parse_tokens(grow),
        requests=parse_tokens(requests or ("20" if parse_tokens(grow) else "1000")),
        hit_rate=hit_rate,
        every=None if every is None else parse_seconds(every),
        gaps=gaps if burst is None else "bursts",
        burst=10 if burst is None else burst,
    )
    prices = {
        "plain": input_price,
        "output": output_price,
        "read": read_price,
        "write": write_price,
        "long_write": long_write_price,
    }
    run_cost(model or ["claude-sonnet-4-6"], pattern, prices, batch, regional, as_json)


@app.command()
def record(
    upstream: Annotated[
        str, typer.Option(help="Where calls go, such as https://api.anthropic.com.")
    ],
    log: Annotated[Path, typer.Option(help="Append each call here, for explain and replay.")],
    port: Annotated[int, typer.Option(help="0 takes any that is free.")] = 8001,
) -> None:
    """Record any program's calls, with a proxy on this machine. Only its base URL changes."""
    from minitransformer.cli.record import run_record

    run_record(upstream, log, port)


@app.command()
def explain(
    log: Annotated[str, typer.Argument(help="JSON Lines or a JSON array; - for standard input.")],
    as_json: Json = False,
    min_read_share: Annotated[
        float | None, typer.Option(help="Exit with 1 if less of the prompt tokens were read.")
    ] = None,
    fail_on_findings: Annotated[
        bool, typer.Option("--fail-on-findings", help="Exit with 1 if there is a fault to mend.")
    ] = False,
    alias: Annotated[
        list[str] | None,
        typer.Option(
            help="NAME=MODEL, for a name of your own, such as a deployment's. Repeatable."
        ),
    ] = None,
) -> None:
    """Say why a log's requests missed the cache, and what a fix would save."""
    from minitransformer.cli.explain import run_explain

    run_explain(log, as_json, min_read_share, fail_on_findings, alias or [])


def _standard_input() -> io.TextIOWrapper:
    return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")


def main() -> None:
    share_the_gpu()
    run_command(app, "minitransformer")
