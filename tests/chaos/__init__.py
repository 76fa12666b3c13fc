"""Real faults against a real cluster of several servers. `scripts/chaos` runs it."""
