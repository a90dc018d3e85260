"""Changes the target."""
