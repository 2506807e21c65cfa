"""The `demo` command: the same survey in two layouts, and what each lets the store reuse."""

import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
from rich.text import Text

from minitransformer import survey
from minitransformer.cli.loading import load_engine
from minitransformer.cli.terminal import new_table, notices, output, printable
from minitransformer.colours import COMPUTED, REUSED
from minitransformer.engine.engine import Engine
from minitransformer.engine.reply import Reply

LAYOUTS = {
    "Answers in the blanks": survey.answers_in_the_blanks,
    "Answers at the bottom": survey.answers_at_the_bottom,
}


def run_demo(model_name: str) -> None:
    output.print(printable(f"Loading {model_name} on {jax.devices()[0].device_kind}"))
    started = time.perf_counter()
    engine = load_engine(model_name, capacity=4096)
    loaded = time.perf_counter()
    with notices.status("Compiling"):
        engine.warm_up(batches=False)
    compiled = time.perf_counter()
    output.print(f"Loaded in {loaded - started:.1f} s. Compiled in {compiled - loaded:.1f} s.")
    if model_name == "tiny":
        output.print("tiny has random weights: its counts are real, and its replies are noise.")
    output.print(
        "\nEach request is the same tools, instructions and six questions, with one person's "
        "answers. It runs with the prefix store, then without, and the logits are compared."
    )

    later_replies = {
        title: _show_layout(engine, title, layout)[1:] for title, layout in LAYOUTS.items()
    }
    output.print("\nAfter the first person:", style="bold")
    for title, replies in later_replies.items():
        share = sum(r.cached_tokens for r in replies) / sum(r.prompt_tokens for r in replies)
        wait = statistics.mean(r.time_to_first_token for r in replies)
        output.print(f"  {title}: {share:.0%} of the prompt reused, first token in {_ms(wait)}")
    output.print(
        "Reuse ends at the first token that differs, so put what changes last.\n"
        f"The requests ran in {time.perf_counter() - compiled:.1f} s."
    )


def _show_layout(
    engine: Engine, title: str, layout: Callable[[dict[str, str]], str]
) -> list[Reply]:
    table = new_table("", "prompt", "cached", "computed", "first token", "uncached", "logit diff")
    replies = {}
    with notices.status(title):
        for person, answers in survey.ANSWERS.items():
            prompt = _encode(engine, layout(answers))
            # A namespace for each layout, so that neither gains from what the other stored.
            reply = replies[person] = engine.generate(prompt, 24, stop="\n", namespace=title)
            cold = engine.generate(prompt, 1, use_cache=False)
            table.add_row(
                person,
                _bar(reply),
                Text(f"{reply.cached_tokens:,}", style=REUSED),
                Text(f"{reply.computed_tokens:,}", style=COMPUTED),
                _ms(reply.time_to_first_token),
                _ms(cold.time_to_first_token),
                f"{np.abs(reply.logits - cold.logits).max():.2g}",
            )
    output.print(f"\n{title}", style="bold")
    output.print(table)
    for person, reply in replies.items():
        cut_short = "..." if reply.stop_reason == "length" else ""
        output.print(f"  Reply on {person}: {printable(reply.text.strip())}{cut_short}")
    return list(replies.values())


def _encode(engine: Engine, form: str) -> list[int]:
    if engine.tokenizer.chat_template is None:
        return engine.tokenizer.encode(f"{survey.INSTRUCTIONS}\n\n{form}\nThis member wants")
    return engine.tokenizer.encode_chat(
        [{"role": "system", "content": survey.INSTRUCTIONS}, {"role": "user", "content": form}]
    )


def _bar(reply: Reply, width: int = 14) -> Text:
    reused = width * reply.cached_tokens // reply.prompt_tokens
    return Text.assemble(("=" * reused, REUSED), ("#" * (width - reused), COMPUTED))


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"
