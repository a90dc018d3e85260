"""Several packages at once: their sources, and installing and repairing them."""
