"""Which node, which device, which to remove, and why."""
