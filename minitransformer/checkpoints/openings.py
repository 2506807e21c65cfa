"""How a chat template opens a reply that is in the history.

For the reply that is to come, a template may add more, such as an empty thought. The next turn's
prompt does not have that, so it parts from this one a few tokens before the end.
"""

from functools import lru_cache

from minitransformer.checkpoints.tokenizer import Tokenizer
from minitransformer.store.index import shared_length

MOST_DROPPED = 16  # tokens


@lru_cache(8)
def reply_opening(tokenizer: Tokenizer) -> list[int]:
    """The tokens between a question and its reply that stay. Empty if there is no such template."""
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    try:
        first, second = tokenizer.encode_chat(turns[:1]), tokenizer.encode_chat(turns)
        other = tokenizer.encode_chat([turns[0] | {"content": "b"}])
    except ValueError:
        return []
    after_the_question = len(first) - shared_length(first[::-1], other[::-1])
    return first[after_the_question : shared_length(first, second)]
