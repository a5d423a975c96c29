"""Data sets: reading them from files, and from whatever a caller passes."""
