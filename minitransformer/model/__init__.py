"""The transformer and its KV cache. Imports nothing else of the package.

Read in this order: config, attention, layers, transformer, cache, inference.

Shapes are written with these letters, in annotations and in einsums alike:

    T  new tokens (queries)       D  model width        K  key/value heads
    S  slots attended to (keys)   H  width of one head  G  query heads per key/value head
    V  vocabulary
"""
