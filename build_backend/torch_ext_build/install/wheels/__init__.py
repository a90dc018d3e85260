"""Gets each package's wheel: published, cached or built."""
