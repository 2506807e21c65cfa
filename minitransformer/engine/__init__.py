"""Serving a request: look up its prefix, prefill the rest, sample, decode and store."""
