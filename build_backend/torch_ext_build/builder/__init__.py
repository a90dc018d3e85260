"""Runs one project's own backend under a spec."""
