"""Facts about the installer, the target and the machine. It only reads."""
