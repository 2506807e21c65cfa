"""The `size` command."""

import json
from dataclasses import asdict

from minitransformer.checkpoints.cache_size import Layer, cache_size
from minitransformer.cli.terminal import new_table, output, printable
from minitransformer.model.checks import check_integer
from minitransformer.traffic.units import counted, parse_bytes, parse_tokens, show_bytes


def run_size(model: str, context: str | None, memory: str, kv_dtype: str, as_json: bool) -> None:
    size, room = cache_size(model, kv_dtype), parse_bytes(memory)
    tokens = (size.context_length or 8192) if context is None else parse_tokens(context)
    check_integer("--context", tokens, minimum=1)
    each = size.sequence_bytes(tokens)
    if as_json:
        layers = [{"count": count, **asdict(layer)} for layer, count in size.layers.items()]
        figures = {"bytes_per_token": size.bytes_per_token, "fixed_bytes": size.fixed_bytes}
        fit = {"context": tokens, "sequence_bytes": each, "memory": room, "sequences": room // each}
        print(json.dumps({"kv_dtype": kv_dtype, **figures, **fit, "layers": layers}, indent=1))
        return
    output.print(printable(f"{model}, with its KV in {kv_dtype}"), style="bold")
    table = new_table("kind", "layers", "bytes a token, in each", "keeps")
    for layer, count in size.layers.items():
        table.add_row(layer.kind, str(count), f"{layer.token_bytes:,}", _what_it_keeps(layer))
    output.print(table)
    fixed = f", and {show_bytes(size.fixed_bytes)} for its windows and states"
    per_token = f"{size.bytes_per_token:,} bytes a token"
    output.print(f"A long sequence takes {per_token}{fixed if size.fixed_bytes else ''}.")
    output.print(f"One of {tokens:,} tokens takes {show_bytes(each)}.")
    sequences = counted(room // each, "such sequence")
    output.print(f"{show_bytes(room)}, apart from the weights, holds {sequences}.")


def _what_it_keeps(layer: Layer) -> str:
    parts = []
    if layer.token_bytes:
        parts.append(f"the latest {layer.window:,} tokens" if layer.window else "every token")
    if layer.state_bytes:
        parts.append(f"a state of {show_bytes(layer.state_bytes)}")
    return ", and ".join(parts) or "nothing: it reads an earlier layer's KV"
