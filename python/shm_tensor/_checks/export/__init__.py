"""Compares an exported safetensors checkpoint with its source."""
