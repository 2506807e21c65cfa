"""Providers' prompt-caching rules, as pure code. Needs no JAX, and no clock of its own.

A request's body becomes a `prompt`, in one of three `formats`: `anthropic`, `openai` or
`responses`. The `rules` then say what it reads and writes, given the `ledger` of entries and the
time, and `prices` turns that into money. What differs between models is in one table, `models`.

For logs, `reported` reads a response's usage, and `estimates` stands in where there is none.
"""
