"""Orlop runs Compose files across machines."""

__version__ = "0.1.0"
