"""Why a request gets no verdict. What is not understood is named, and never taken for absent."""

import re

from minitransformer.providers.estimates import block_sizes, runs_at_the_provider
from minitransformer.providers.models import MODELS
from minitransformer.providers.prompt import Prompt
from minitransformer.providers.reported import Response, has_a_read_count, unknown_cache_count
from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain.envelopes import Envelope

NO_READ_COUNT = "no count of cached tokens was reported, which is not the same as a count of 0"
MOST_IN_SERVER_TOOLS = 4500  # tokens of their definitions. More is from running them
MOST_TOO_MANY = 6  # times as many tokens as an estimate may have, as for a text of spaces
MOST_IN_A_TEMPLATE = 500  # tokens that a provider or a chat template may add


def why_reads_unknown(
    envelope: Envelope, model: str, prompt: Prompt | None, reported: Usage | None
) -> str:
    usage = envelope.response.get("usage") or {}
    if reported:
        if not reported.prompt:  # as some gateways report for a stream
            return NO_READ_COUNT
        if name := unknown_cache_count(usage, reported):
            return f"its usage has a count that is not understood: {name[:60]}"
        # Claude's input_tokens leaves out what was read, so by itself it shows that nothing was.
        is_claudes = "input_tokens" in usage and model.startswith("claude")
        return "" if is_claudes or reported.written or has_a_read_count(usage) else NO_READ_COUNT
    if prompt and any(block.kind == "hidden" for block in prompt.blocks):
        return "it has no usage, and the provider holds a part of its prompt, or the log cut it"
    if prompt and None in block_sizes(prompt):
        return "it has no usage, and the size of a part, such as a linked file, cannot be known"
    if re.search("clear_tool|compact", str(envelope.body.get("context_management"))):
        return "it has no usage, and its context_management lets the provider edit the history"
    # A provider's rules say what it would read. On another server, that depends on its room.
    return "" if model in MODELS else NO_READ_COUNT


def why_not_the_prompt(
    envelope: Envelope, response: Response, prompt: Prompt, reported: Usage
) -> str:
    """Why the request that was logged is not what the model was given."""
    if response.web_searches or (response.usage and len(response.usage.iterations or []) > 1):
        return "the provider ran the model several times, on more than the request shows"
    if response.was_edited:
        return "the provider edited the history, as its context_management asked"
    sizes = block_sizes(prompt)
    seen = sum(filter(None, sizes))
    if MOST_TOO_MANY * reported.prompt < seen:
        return "its usage has far fewer tokens than its text, as if the server had cut the prompt"
    has_server_tools = None in sizes and any(map(runs_at_the_provider, prompt.blocks))
    if has_server_tools and reported.prompt > 1.5 * seen + MOST_IN_SERVER_TOOLS:
        return "the provider's own tools added to the prompt, out of sight"
    if None in sizes:
        return ""
    # An estimate takes four bytes for a token. Dense text has two, and a local toy model has one.
    densest = 3 if envelope.url.startswith("https:") else 4.5
    if reported.prompt > densest * seen + MOST_IN_A_TEMPLATE:
        return "most of its prompt is not in the log, which has far fewer tokens than its usage"
    has_a_marker = prompt.automatic or any(block.marker for block in prompt.blocks)
    if prompt.rules.regime == "anthropic" and not has_a_marker and reported.prompt > reported.plain:
        return "it used the cache with no marker, so the log does not have all that was sent"
    return ""
