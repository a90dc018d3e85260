"""Checks a launch before torch's ranks try to meet."""

from .init import check_every_init, init_distributed, launch_problems, launch_variables

__all__ = ["check_every_init", "init_distributed", "launch_problems", "launch_variables"]
