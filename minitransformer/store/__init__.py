"""KV that outlives a request. Nothing here knows what a model is.

An `index` knows which prefixes are held: `radix` and `block_hash` are two ways to build one.
`pages` counts who holds each page of memory, and `paged_store` joins the two. `pool` has the
arrays behind the pages.
"""
