"""Providers' prompt-caching rules, as pure code. Needs no JAX, and no clock of its own.

A request body becomes a `prompt` (`anthropic`, `openai`). The `rules` then say what it reads and
writes, given the `ledger` of entries and the time, and `prices` turns that into money. What differs
between models is in one table, `models`.
"""
