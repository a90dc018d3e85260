"""Finishes, audits and merges wheels, by reading their binaries."""
