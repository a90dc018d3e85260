"""Collects a stack's wheels for one target into a folder that pip and uv install offline."""
