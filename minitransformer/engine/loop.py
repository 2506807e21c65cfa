"""The step loop. Every reply, to one prompt or to a server's many, comes from calling `step`."""

from collections.abc import Callable, Sequence
from typing import Any

from minitransformer.engine.scheduler import Scheduler

# Runs the next so many tokens of each job, and writes their KV into that job's pages.
# Gives, for each job, the logits of the last of them.
Run = Callable[[Sequence[Any], int], Sequence[Any]]


def step(scheduler: Scheduler, run: Run) -> None:
    """Schedule, run, sample."""
    scheduler.store.expire()
    jobs, count = scheduler.schedule()
    for job, logits in zip(jobs, run(jobs, count), strict=True):
        job.lease.length += count
        if job.lease.length == len(job.tokens):  # otherwise more of its prompt is still to come
            job.add_token(logits)
            if job.is_prefilling:
                job.is_prefilling = False
                scheduler.keep(job)  # now, so that others can share the prompt while it decodes
    scheduler.remove_those_over()
