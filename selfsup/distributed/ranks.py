"""Rank information, read from torchrun's environment variables."""

import ctypes
import os
import signal
from datetime import timedelta

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_PR_SET_PDEATHSIG = 1


def launched_world_size() -> int:
    """Return the launched world size, even before the process group is started."""
    return int(os.environ.get('WORLD_SIZE', 1))


def local_rank() -> int:
    """Return this rank's index on its node."""
    return int(os.environ.get('LOCAL_RANK', 0))


def local_world_size() -> int:
    """Return the number of ranks on this node."""
    return int(os.environ.get('LOCAL_WORLD_SIZE', 1))


def timeout() -> timedelta:
    """Return how long to wait for an unresponsive rank: SELFSUP_TIMEOUT, or 600 s."""
    return timedelta(seconds=float(os.environ.get('SELFSUP_TIMEOUT', 600)))


def die_with_parent() -> None:
    """Make the kernel kill this process when its parent process exits."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
