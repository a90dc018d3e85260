"""Checks of a launch and of an export. They never import the compiled module."""
