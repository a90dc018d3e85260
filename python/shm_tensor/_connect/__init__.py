"""Finds a peer, agrees on a transport with it, and queues operations until that is done."""
