"""What runs inside pip's process, and inside the backends that it starts."""
