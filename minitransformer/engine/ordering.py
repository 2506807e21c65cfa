"""In what order to serve a queue. Needs no JAX."""

from collections.abc import Sequence

from minitransformer.store.index import Scope
from minitransformer.store.radix import RadixIndex

ORDERS = ("longest_prefix", "arrival")


def longest_prefix_first(
    prompts: Sequence[Sequence[int]], scopes: Sequence[Scope], stored: Sequence[int]
) -> list[int]:
    """The prompts' numbers, in order. `stored` says how much of each the store holds now.

    Start with the longest stored prefix. Then take whichever shares most with the last served.
    That is a depth-first walk of the queue's own radix tree. Each shared prefix is finished with
    before the next is begun, so it is computed once even if the store can hold just one prompt.
    """
    tree = RadixIndex()
    for number in sorted(range(len(prompts)), key=lambda number: -stored[number]):
        # An ending that no other prompt has makes each one a leaf, and says which it is.
        tokens = (*prompts[number], -1 - number)
        no_kv = [0] * (len(tokens) - tree.peek(tokens, scopes[number]))
        tree.insert(tokens, no_kv, now=0, scope=scopes[number])
    return [-1 - run.tokens[-1] for run in tree.runs() if run.tokens[-1] < 0]
