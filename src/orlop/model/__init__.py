"""Frozen records, units, constraints, errors and the messages on the wire."""
