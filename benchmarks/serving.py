"""The speed of the server and of `explain`: `python -m benchmarks.serving --help`."""

import http.client
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

import typer

import minitransformer as mt
from minitransformer import survey
from minitransformer.cli.terminal import run_command
from minitransformer.providers.raw import Json

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True)
MARKER = {"cache_control": {"type": "ephemeral"}}


@app.command()
def overhead(model: str = mt.DEFAULT_MODEL, rounds: int = 60) -> None:
    """A 4,000-token hit over HTTP, less the time within it spent in the engine and tokenizing."""
    from minitransformer.server.running import LocalServer

    engine = mt.Engine.load(model, store=mt.PrefixStore(ttl=None), capacity=8192)
    engine.warm_up(batches=False)
    server, inside, added = LocalServer(engine), [], []

    def timed(function: Callable) -> Callable:
        def run(*arguments: object, **options: object) -> object:
            started = time.perf_counter()
            result = function(*arguments, **options)
            inside.append(time.perf_counter() - started)
            return result

        return run

    engine.request = timed(engine.request)  # type: ignore[method-assign]
    runner = engine.store.thread.core.runner
    runner.run = timed(runner.run)  # type: ignore[method-assign]
    engine.tokenizer.encode_framed = timed(engine.tokenizer.encode_framed)  # type: ignore[method-assign]
    system = engine.tokenizer.decode(engine.tokenizer.encode(survey.HANDBOOK * 20)[:4000])
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    for number in range(rounds + 1):
        body = _request([_text(system) | MARKER], [f"Question {number}"]) | {"max_tokens": 1}
        inside.clear()
        started = time.perf_counter()
        connection.request("POST", "/v1/messages", json.dumps(body).encode())
        read = json.load(connection.getresponse())["usage"]["cache_read_input_tokens"]
        added.append(1000 * (time.perf_counter() - started - sum(inside)))
    server.stop()
    print(
        f"A hit of {read:,} tokens: HTTP and the rules add a median of "
        f"{statistics.median(added[1:]):.1f} ms, and at most {max(added[1:]):.1f}"
    )


@app.command()
def clients(shape: str = "135M", count: int = 12, reply: int = 128, rounds: int = 3) -> None:
    """The server's tokens a second with so many clients at once, over that with one."""
    from minitransformer.bench.plans import Plan
    from minitransformer.bench.timing import Timer
    from minitransformer.bench.workloads import bench_engine, random_model
    from minitransformer.server.running import LocalServer

    engine = bench_engine(random_model(Plan(shape=shape).config), Plan.capacity)
    engine.warm_up()
    server = LocalServer(engine)

    def ask(number: int) -> None:
        body = _request([], [f"Client {number} asks this."]) | {"max_tokens": reply}
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/v1/messages", json.dumps(body).encode())
            if json.load(connection.getresponse())["usage"]["output_tokens"] != reply:
                raise ValueError("a reply was cut short")

    def ask_together(how_many: int) -> None:
        with ThreadPoolExecutor(how_many) as threads:
            list(threads.map(ask, range(how_many)))

    one, many = Timer(rounds).compare({n: partial(ask_together, n) for n in (1, count)}).values()
    server.stop()
    alone, together = reply / one.median, count * reply / many.median
    print(
        f"One client gets {alone:.0f} tokens a second, and {count} get {together:.0f} in all: "
        f"{together / alone:.1f} times the rate"
    )


@app.command()
def explain(megabytes: int = 100) -> None:
    """The command's whole time on made-up logs of several kinds, at this size and a tenth of it."""
    for make in (timestamps, conversations, surveys, one_conversation, one_with_a_clock):
        (_, short), (requests, long) = (
            _time_explain(make(), size) for size in (megabytes / 10, megabytes)
        )
        print(
            f"{make.__name__}: {requests:,} requests in {long:.1f} s, which is "
            f"{long / short:.1f} times as long as for a tenth of the bytes"
        )


def timestamps() -> Iterator[Json]:
    for number in count():
        yield _request(
            [_text(f"Time {number}\n{survey.HANDBOOK * 4}") | MARKER], [_words(number, 30)]
        )


def conversations() -> Iterator[Json]:
    for number in count():
        turns = [_words(f"{number} {turn}", 40) for turn in range(39)]
        for length in range(1, len(turns) + 1, 2):
            yield _request([_text(survey.HANDBOOK * 3)], turns[:length])


def surveys() -> Iterator[Json]:
    for number in count():
        answers = {topic: _words(f"{number} {topic}", 2) for topic in survey.TOPICS}
        yield _request([_text(survey.HANDBOOK) | MARKER], [survey.answers_in_the_blanks(answers)])


def one_conversation(has_a_clock: bool = False) -> Iterator[Json]:
    turns: list[str] = []
    for number in count():
        turns += [_words(f"{number} {turn}", 15) for turn in range(2 if turns else 1)]
        yield _request([_text(f"Time {number * has_a_clock}\n{survey.HANDBOOK * 3}")], turns)


def one_with_a_clock() -> Iterator[Json]:
    return one_conversation(has_a_clock=True)


def _time_explain(requests: Iterator[Json], megabytes: float) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as folder:
        path, lines = Path(folder, "log.jsonl"), 0
        with path.open("wb") as file:
            while file.tell() < megabytes * 1e6:
                lines += 1
                file.write(
                    json.dumps({"timestamp": 5 * lines, "request": next(requests)}).encode() + b"\n"
                )
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "minitransformer", "explain", path],
            check=True,
            capture_output=True,
        )
        return lines, time.perf_counter() - started


def _request(system: list[Json], turns: list[str]) -> Json:
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)
    ]
    return {"model": "claude-sonnet-5-5", "system": system, "messages": messages}


def _text(words: str) -> Json:
    return {"type": "text", "text": words}


def _words(seed: int | str, length: int) -> str:
    return " ".join(random.Random(seed).choices(survey.HANDBOOK.split(), k=length))


if __name__ == "__main__":
    run_command(app, "python -m benchmarks.serving")
