"""A small transformer that shows how attention, the KV cache and prompt caching work."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minitransformer.checkpoints.loading import load as load
    from minitransformer.checkpoints.loading import load_tokenizer as load_tokenizer
    from minitransformer.engine.engine import Engine as Engine
    from minitransformer.engine.prefix_store import PrefixStore as PrefixStore
    from minitransformer.engine.reply import Reply as Reply
    from minitransformer.model.cache import KVCache as KVCache
    from minitransformer.model.config import Config as Config
    from minitransformer.model.eviction import evict as evict
    from minitransformer.model.inference import decode as decode
    from minitransformer.model.inference import forward as forward
    from minitransformer.model.inference import prefill as prefill
    from minitransformer.model.sharding import empty_cache as empty_cache
    from minitransformer.model.sharding import shard as shard
    from minitransformer.model.transformer import Transformer as Transformer
    from minitransformer.store.block_hash import BlockHashIndex as BlockHashIndex
    from minitransformer.store.radix import RadixIndex as RadixIndex
    from minitransformer.traffic.recording import async_recording_client as async_recording_client
    from minitransformer.traffic.recording import recording_client as recording_client
    from minitransformer.traffic.template import PromptTemplate as PromptTemplate

__version__ = "0.1.0"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each name is imported on first use, so that what needs no JAX does not wait for it.
_MODULE_OF = {
    "BlockHashIndex": "store.block_hash",
    "Config": "model.config",
    "Engine": "engine.engine",
    "KVCache": "model.cache",
    "PrefixStore": "engine.prefix_store",
    "PromptTemplate": "traffic.template",
    "RadixIndex": "store.radix",
    "Reply": "engine.reply",
    "Transformer": "model.transformer",
    "async_recording_client": "traffic.recording",
    "decode": "model.inference",
    "empty_cache": "model.sharding",
    "evict": "model.eviction",
    "forward": "model.inference",
    "load": "checkpoints.loading",
    "load_tokenizer": "checkpoints.loading",
    "prefill": "model.inference",
    "recording_client": "traffic.recording",
    "shard": "model.sharding",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_OF]
