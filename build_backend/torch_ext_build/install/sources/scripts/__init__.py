"""Code for other processes: the target's Python, and pip."""
