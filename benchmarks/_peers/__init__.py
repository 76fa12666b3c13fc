"""Orlop and its peers, each set up for the same work."""
