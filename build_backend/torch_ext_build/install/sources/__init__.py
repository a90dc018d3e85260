"""Where packages come from, and what is installed."""
