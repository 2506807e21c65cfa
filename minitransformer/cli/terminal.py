"""Printing. What a user or a model wrote stays text: never markup, never a control code."""

import io
import os
import re
import sys
from typing import TYPE_CHECKING

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from minitransformer.engine.reply import Reply, Stream

output = Console(markup=False, emoji=False, highlight=False)
notices = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: str) -> str:
    """Spell out control characters other than newline and tab."""
    controls = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def notice(text: str, style: str = "dim") -> None:
    notices.print(printable(text), style=style, soft_wrap=True)


def show_line(line: str) -> None:
    """For a server's console."""
    try:
        print(printable(line), flush=True)
    except OSError:  # nobody reads the console any more, as after `| head`; clients still matter
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def new_table(first: str, *numbers: str) -> Table:
    """The first column is for names, and the others for numbers. Nothing is ever cut short."""
    columns = (Column(name, justify="right", overflow="fold") for name in numbers)
    return Table(
        Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, collapse_padding=True
    )


def run_command(app: typer.Typer, name: str) -> None:
    """Run a command line. Bad input gets one line and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write any character
    try:
        app(prog_name=name)
    except ValueError as error:
        notice(f"error: {error}", style="red")
        sys.exit(2)


def print_stream(stream: "Stream", first_token_note: str = "") -> "Reply":
    """Print the reply as it comes, and its counts on standard error."""
    for piece in stream:
        sys.stdout.write(printable(piece))
        sys.stdout.flush()
    print(flush=True)
    reply = stream.reply
    notice(
        f"[prompt: {reply.cached_tokens:,} cached + {reply.computed_tokens:,} new tokens; "
        f"first token in {reply.time_to_first_token * 1000:,.0f} ms{first_token_note}; "
        f"reply: {len(reply.tokens):,} tokens, stopped by {reply.stop_reason}]"
    )
    return reply
