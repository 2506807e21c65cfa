"""The step loop. Every reply, to one prompt or to a server's many, comes from calling `step`."""

from collections.abc import Callable, Sequence
from typing import Any

from minitransformer.engine.scheduler import Scheduler

# Runs the next so many tokens of each job, and samples the one that follows. It is `run_step` from
# model/cache.py once more: the buffers are the whole pool, the slots come from `Pages.slots`, and
# attention reads each job's own pages. runner.py has it, with the padding that JAX needs.
RunModel = Callable[[Sequence[Any], int], Sequence[Any]]


def step(scheduler: Scheduler, run: RunModel) -> None:
    """Schedule, run, and hand out the tokens."""
    scheduler.store.expire()
    jobs, count = scheduler.schedule()
    for job, token in zip(jobs, run(jobs, count), strict=True):
        job.lease.length += count
        if job.lease.length == len(job.tokens):  # otherwise more of its prompt is still to come
            job.add_token(token)
            if job.is_prefilling:
                job.is_prefilling = False
                scheduler.keep(job)  # now, so that others can share the prompt while it decodes
    scheduler.remove_those_over()
