"""Readers and writers of shared objects and wheels."""
