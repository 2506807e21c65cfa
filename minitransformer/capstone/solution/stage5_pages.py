"""Stage 5: one new token for each of several sequences, whose KV is in pages."""

from typing import Any

import numpy as np
from jaxtyping import Float

# For each layer, the keys and the values in every slot. Page p starts at slot p * page_size.
Pool = list[tuple[Float[np.ndarray, "K slots H"], Float[np.ndarray, "K slots H"]]]


def decode_batch(
    model: Any,
    tokens: list[int],
    lengths: list[int],
    tables: list[list[int]],
    pool: Pool,
    free: list[int],
    page_size: int,
) -> Float[np.ndarray, "B V"]:
    """Run `tokens[b]` as the next token of sequence b, for all B at once. Return their logits.

    Sequence b has `lengths[b]` tokens so far, in the pages that `tables[b]` lists. If it has no
    room for another, move a page from `free` to the end of its table. Write the new keys and
    values into `pool`. So `tables`, `free` and `pool` change, and the caller updates `lengths`.
    """
    all_slots = []
    for table, length in zip(tables, lengths, strict=True):
        if length == len(table) * page_size:
            table.append(free.pop())
        positions = np.arange(length + 1)
        pages = np.array(table)[positions // page_size]
        all_slots.append(pages * page_size + positions % page_size)
    newest, x = [slots[-1] for slots in all_slots], model.embed(tokens)
    for layer, (keys, values) in enumerate(pool):
        queries, new_keys, new_values = model.before_attention(layer, x, np.array(lengths))
        keys[:, newest], values[:, newest] = new_keys, new_values
        attended = [
            model.attend(
                queries[:, [row]], keys[:, slots], values[:, slots], np.ones((1, len(slots)), bool)
            )
            for row, slots in enumerate(all_slots)
        ]
        x = model.after_attention(layer, x, np.concatenate(attended, axis=1))
    return model.unembed(x)
