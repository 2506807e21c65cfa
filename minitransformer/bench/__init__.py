"""Benchmarks: how time is taken (`timing`), at what sizes (`plans`), and one module per suite."""
