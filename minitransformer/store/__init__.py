"""KV that outlives a request. Nothing here knows what a model is.

Read `radix`, which knows what prefixes are held; `pages`, which counts who holds each page of
memory; and `paged_store`, which joins the two. `block_hash` is another kind of index, `index` is
what the two kinds share, `pool` has the arrays behind the pages, and `disk` keeps KV in files.
"""
