"""Finds a peer, agrees on a transport with it, and attaches that to the native endpoint."""
