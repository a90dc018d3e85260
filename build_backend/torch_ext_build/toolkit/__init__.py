"""The tools as builds see them: the CUDA toolkit view, and the launcher."""
