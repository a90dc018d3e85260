"""Readers and the editor of shared objects."""
