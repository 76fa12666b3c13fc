"""The ways of running a task."""
