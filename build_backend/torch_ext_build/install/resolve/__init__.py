"""Decides what may stay, and asks pip for the rest."""
