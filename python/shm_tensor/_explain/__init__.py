"""Reads the ranks' records, and says who waits for whom and why. Standard library only."""
