"""The compiled module, and what it needs from Python."""
