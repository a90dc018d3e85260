"""Finds a peer, chooses a transport with it, and holds calls until that is done."""
