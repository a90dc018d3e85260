"""Decides what may stay, and asks pip for the rest.

pip resolves, because uv sees no system site packages and runs sdists' backends by itself. It runs
without isolation, which would fetch a second torch for each sdist, and scripts/describe_backend.py
answers for every backend. scripts/run_pip.py adds overrides and an index for each package. That
uses pip's insides, so run the backend's tests before raising pip's upper bound.
"""
