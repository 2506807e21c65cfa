"""Serving a request: look up its prefix, prefill the rest, sample, decode and store.

Start at `Engine._run` in `engine`. A `request` keeps the reply so far, with `sampling` and `text`.
`scheduler` and `batch` are for `generate_many`.
"""
