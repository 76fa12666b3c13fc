"""Durable commits and blobs."""
