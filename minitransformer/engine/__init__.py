"""Serving requests: many at once, a step at a time, on the store's pages.

Read `scheduler`, then `loop`. The rest stands around those two:

    runner         pads a step, and runs it on the device
    request        turns logits into a reply, with `sampling` and `text`
    worker         the thread that turns the loop, for callers on any thread
    prefix_store   the public store, which owns the pages, the loop and that thread
    engine         the public `generate`, `stream` and `generate_many`
"""
