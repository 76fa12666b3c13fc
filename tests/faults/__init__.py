"""Deterministic simulation: the real control core and agents' real decisions, among seeded faults.

`Run(seed).play()` raises `Violation` or returns. See docs/fault-testing.md.
"""
