"""What a cache does for a whole stream of requests, and what that costs. Needs no JAX."""
