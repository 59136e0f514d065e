"""This process's place among the ranks, as torchrun's variables describe it."""

import ctypes
import os
import signal
from datetime import timedelta

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_PR_SET_PDEATHSIG = 1


def launched_ranks() -> int:
    """Count the ranks that were started, whether or not they have met yet."""
    return int(os.environ.get('WORLD_SIZE', 1))


def local_rank() -> int:
    return int(os.environ.get('LOCAL_RANK', 0))


def local_ranks() -> int:
    """Count the ranks that share this node."""
    return int(os.environ.get('LOCAL_WORLD_SIZE', 1))


def timeout() -> timedelta:
    """Return how long a rank waits for one that gives no sign of life."""
    return timedelta(seconds=float(os.environ.get('SELFSUP_TIMEOUT', 600)))


def die_with_parent() -> None:
    """Have the kernel kill this process when the one that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
