"""Runs the tasks assigned to one node."""
