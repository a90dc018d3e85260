"""Pure functions from facts and settings to a plan, and from a plan to flags."""
