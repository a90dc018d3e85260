"""Checks a launch, and says why torch's ranks fail to meet."""

from .environment import launch_variables
from .init import check_every_init, init_distributed
from .review import launch_problems

__all__ = ["check_every_init", "init_distributed", "launch_problems", "launch_variables"]
