"""Benchmarks. Each module whose name has no leading underscore is one, and `scripts/bench NAME` runs it."""
