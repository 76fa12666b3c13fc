"""Stored data of every format that was ever released, which every later version must read."""
