"""Scripts that run in another interpreter, and print what they find."""
