"""KV that outlives a request.

`radix` knows which prefixes are held, `pool` holds their numbers, and `prefix_store` joins the two.
"""
