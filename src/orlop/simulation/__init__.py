"""The real control core on a fake clock."""
