"""The CUDA toolkit as builds see it: fetched, viewed and tested."""
