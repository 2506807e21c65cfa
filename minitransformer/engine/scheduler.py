"""In what order to serve a queue, and which requests to decode together. Needs no JAX."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minitransformer.store.radix import RadixIndex, shared_length

ORDERS = ("longest_prefix", "arrival")


@dataclass(frozen=True)
class Job:
    """All that the scheduler needs to know of a request."""

    number: int  # its place in the caller's list
    prompt: Sequence[int]
    namespace: str = ""
    reply_slots: int = 0  # the most that its reply can add to a cache
    stored: int = 0  # how much of its prompt the store holds now


def longest_prefix_first(jobs: Sequence[Job]) -> list[Job]:
    """Start with the longest stored prefix. Then take whichever shares most with the last served.

    That is a depth-first walk of the queue's own radix tree. Each shared prefix is finished with
    before the next is begun, so it is computed once even if the store can hold just one prompt.
    """
    tree = RadixIndex()
    for place in sorted(range(len(jobs)), key=lambda place: -jobs[place].stored):
        # An ending that no other prompt has makes each one a leaf, and says which it is.
        tokens, namespace = (*jobs[place].prompt, -1 - place), jobs[place].namespace
        no_kv = [0] * (len(tokens) - tree.peek(tokens, namespace))
        tree.insert(tokens, no_kv, now=0, scope=namespace)
    return [jobs[-1 - run.tokens[-1]] for run in tree.runs() if run.tokens[-1] < 0]


def batches(jobs: Sequence[Job], batch_size: int, capacity: int) -> Iterator[list[Job]]:
    """Cut the queue, in order, into batches whose prompts and replies fit in one cache."""
    batch: list[Job] = []
    used = 0
    for job in jobs:
        alone = len(job.prompt) + job.reply_slots
        needed = alone - best_to_share_with(job, batch)[1]
        if batch and (len(batch) == batch_size or used + needed > capacity):
            yield batch
            batch, used, needed = [], 0, alone
        batch.append(job)
        used += needed
    if batch:
        yield batch


def best_to_share_with(job: Job, earlier: Sequence[Job]) -> tuple[int, int]:
    """Which of the `earlier` jobs has the longest prefix in common with this one, and how long."""
    lengths = [
        shared_length(job.prompt, other.prompt) if other.namespace == job.namespace else 0
        for other in earlier
    ]
    return max(enumerate(lengths), key=lambda row: row[1], default=(0, 0))
