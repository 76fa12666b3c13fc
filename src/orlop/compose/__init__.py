"""Compose files to specs."""
