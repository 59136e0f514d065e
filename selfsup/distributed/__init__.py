"""Devices, resource limits, launchers, the process group and shared memory."""
