"""The CUDA toolkit as builds see it."""
