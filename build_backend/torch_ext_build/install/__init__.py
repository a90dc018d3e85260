"""Several packages at once: their sources, resolving, their wheels, and installing."""
