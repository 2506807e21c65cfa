"""`tiny`: a model that needs no download. Its weights are random, so its text is noise."""

import tokenizers
from flax import nnx

from minitransformer.checkpoints.chat_template import ChatTemplate
from minitransformer.checkpoints.tokenizer import Tokenizer
from minitransformer.model.config import Config
from minitransformer.model.transformer import Transformer

_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)


def tiny_model(config: Config) -> Transformer:
    return Transformer(config, rngs=nnx.Rngs(0))


def tiny_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8. 256 opens a turn and 257 ends it."""
    # ByteLevel spells a printable byte as itself, and the others as chr(256), chr(257) and so on.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) >= 256)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return Tokenizer(backend, end_tokens=[257], chat_template=ChatTemplate(_CHAT_TEMPLATE))
