"""Precompiles torch's headers for the sources that share them."""
