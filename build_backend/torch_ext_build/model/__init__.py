"""Frozen data. Nothing here does I/O."""
