"""Joins builds of one release, each for another torch, into one wheel."""
