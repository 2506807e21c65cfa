"""Serving requests: many at once, a step at a time, on the store's pages.

Read `scheduler`, then `loop`. The rest stands around those two:

    runner         runs a step on the device, with `paged_step` and `sampling`
    request        turns tokens into a reply, with `text`
    worker         the thread that turns the loop, for callers on any thread
    lockstep       keeps that loop in step with those of other processes
    disk_tier      puts the disk behind the pages
    machine        sizes the pool, and joins all these
    prefix_store   the public store, which owns the pages, the loop and that thread
    engine         the public `generate`, `stream` and `generate_many`
"""
