"""The HTTP API as Python."""
