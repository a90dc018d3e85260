"""Megatron on shm-tensor."""
