"""Code that is copied out or run as a script. It needs only the standard library."""
