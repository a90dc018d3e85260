"""Scripts that use pip as a library. They run in a process of their own."""
