"""The I/O around control."""
