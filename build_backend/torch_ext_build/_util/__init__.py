"""Plumbing that knows nothing of torch."""
