"""KV that outlives a request.

An `index` knows which prefixes are held: `radix` and `block_hash` are two ways to build one.
`pool` holds their numbers, and `prefix_store` joins the two.
"""
