"""This machine and its processes: devices, limits, launchers and the process group."""
