"""The `chat` command."""

from typing import Any, TextIO

from minitransformer.cli.terminal import notice, notices, print_stream, printable
from minitransformer.engine.engine import Engine


def run_chat(engine: Engine, system: str | None, lines: TextIO, **options: Any) -> None:
    """Like any chat client, send the whole conversation each turn. The store makes that cheap."""
    history = [] if system is None else [{"role": "system", "content": system}]
    # A model without a template, or a bad option, is refused before the wait.
    engine.stream(engine.tokenizer.encode_chat([*history, _from_user("")]), **options).close()
    with notices.status("Compiling"):
        engine.warm_up(batches=False)
    notice("Type a message. /exit or the end of input leaves.")

    while True:
        if lines.isatty():
            notices.print("> ", end="", style="bold")
        line = lines.readline()
        if not line or line.strip() == "/exit":
            return
        if not line.strip():
            continue
        messages = [*history, _from_user(line.rstrip("\n"))]
        try:
            stream = engine.stream(engine.tokenizer.encode_chat(messages), **options)
        except ValueError as error:
            if not lines.isatty():
                raise
            notice(f"error: {error}", style="red")  # the conversation so far is kept
            continue
        if not lines.isatty():  # nobody typed it, so it is not on the screen to part the replies
            print("\n" * (len(messages) > 2) + f"> {printable(line.strip())}")
        history = [*messages, {"role": "assistant", "content": print_stream(stream).text}]


def _from_user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
