"""How many tokens a prompt has, without the provider's tokenizer.

The figures for text and tools were fitted to recorded calls: docs/bill.md says how well.
"""

import json
import re
from functools import lru_cache
from itertools import accumulate

from minitransformer.providers.models import MODELS
from minitransformer.providers.pictures import picture_tokens
from minitransformer.providers.prompt import Block, Layout, Prompt
from minitransformer.providers.raw import Json

BYTES_PER_TOKEN = 4
PER_BLOCK, TO_OPEN_THE_REPLY = 3, 3
# What is added out of sight: how to call tools, and how to think.
_CLAUDE_ON_TOOLS, _CLAUDE_ON_THINKING, _GPT_ON_TOOLS, _GPT_5_CHAT_ON_TOOLS = 480, 30, 15, 95
_CLAUDES_OWN_TOOLS = {"bash": 245, "text": 700, "computer": 735}  # by how their `type` starts
_PICTURES = ("image", "image_url", "input_image")
# What these hold is elsewhere, or is not text.
_UNKNOWABLE = (
    *("hidden", "item_reference", "compaction", "reasoning", "redacted_thinking"),
    *("file", "input_file", "container_upload", "input_audio", "video_url"),
)


def block_sizes(prompt: Prompt) -> list[float | None]:
    """None where it cannot be known, as for a file that is given by its id."""
    sizes = [_size(block, prompt.model) for block in prompt.blocks]
    return [sizes[0] and sizes[0] + _preamble(prompt), *sizes[1:]]


def layout_of(sizes: list[float], tail: float = TO_OPEN_THE_REPLY) -> Layout:
    *ends, total = map(round, accumulate([*sizes, tail]))
    return Layout(ends, max(total, ends[-1] + 1))


def runs_at_the_provider(block: Block) -> bool:
    """Whether it is a tool such as web search, whose work is added to the prompt out of sight."""
    own = ("custom", "function", "namespace", *_CLAUDES_OWN_TOOLS)
    return block.kind == "tool" and _type_of(block) not in own


def _preamble(prompt: Prompt) -> int:
    first = prompt.blocks[0]
    if prompt.rules.provider == "anthropic":
        thinks = '"disabled"' not in prompt.settings["thinking"].value
        return _CLAUDE_ON_TOOLS * (first.kind == "tool") + _CLAUDE_ON_THINKING * thinks
    is_gpt_5_chat = re.fullmatch("gpt-5(-.*)?", prompt.model) and '"function": {' in first.text
    return (_GPT_5_CHAT_ON_TOOLS if is_gpt_5_chat else _GPT_ON_TOOLS) * (first.kind == "tool")


@lru_cache(2**14)  # each turn of a conversation repeats the blocks of the last
def _size(block: Block, model: str) -> float | None:
    """OpenAI writes tools and their calls out without most of the JSON around them."""
    is_openais = model in MODELS and MODELS[model].provider == "openai"
    if block.kind == "text":
        return PER_BLOCK + _bytes(block.text) / BYTES_PER_TOKEN
    if block.kind in _UNKNOWABLE or runs_at_the_provider(block):
        return None
    if block.kind in ("tool", "schema") and is_openais:
        return max(_bytes(block.text) - 130, 20) / 5.5
    own = _CLAUDES_OWN_TOOLS.get(_type_of(block), 0) if block.kind == "tool" else 0
    size = _part_size(json.loads(block.text), model)
    return size and PER_BLOCK + own + (
        max(size - 18, 1) if is_openais and block.kind not in _PICTURES else size
    )


@lru_cache(2**10)
def _type_of(tool: Block) -> str:
    """Less its version."""
    return str(json.loads(tool.text).get("type", "custom")).split("_")[0]


def _part_size(part: Json, model: str) -> float | None:
    kind, source = part.get("type"), part.get("source")
    if kind in _PICTURES:
        return picture_tokens(part, model)
    if kind == "thinking":  # its signature is no text, and may be all that there is
        return _bytes(str(part["thinking"])) / BYTES_PER_TOKEN if part.get("thinking") else None
    is_text = isinstance(source, dict) and source.get("type") in ("text", "content")
    if kind in _UNKNOWABLE or (kind == "document" and not is_text):
        return None
    inner = next((n for n in ("content", "output") if isinstance(part.get(n), list)), None)
    sizes = [
        _part_size(each, model) for each in part.get(inner or "", []) if isinstance(each, dict)
    ]
    rest = json.dumps({name: part[name] for name in part if name != inner}, ensure_ascii=False)
    if None in sizes or '"encrypted_' in rest:
        return None
    return sum(filter(None, sizes)) + _bytes(rest) / BYTES_PER_TOKEN


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
