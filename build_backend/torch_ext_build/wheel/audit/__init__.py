"""Whether binaries fit a torch, and which faults are fatal."""
