"""Setting this process up as a rank. MMEngine's `init_dist` assumes CUDA."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from selfsup.environment import pick_device

# One rank scans the data or saves while the others wait.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


@contextmanager
def joined_ranks() -> Iterator[torch.device]:
    """Yield this rank's device, inside torchrun's process group if there is one."""
    device = pick_device()
    on_gpu = device.type == 'cuda'
    if on_gpu:
        torch.cuda.set_device(device)
    starts_group = (
        int(os.environ.get('WORLD_SIZE', 1)) > 1 and not dist.is_initialized()
    )
    if starts_group:
        dist.init_process_group(
            'nccl' if on_gpu else 'gloo',
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if on_gpu else None,
        )
    yield device
    # Not after an error: it would wait for ranks that are stuck in a collective.
    if starts_group:
        dist.barrier()
        dist.destroy_process_group()


@contextmanager
def memory_reused(device: torch.device) -> Iterator[None]:
    """On a CPU, have glibc keep freed memory for the next step.

    It otherwise returns each large activation to the kernel, and faulting the pages in
    again takes a tenth of a step or more.
    """
    if device.type != 'cpu':
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, 65536)  # glibc's defaults
        libc.mallopt(_M_TRIM_THRESHOLD, 128 * 1024)
        libc.malloc_trim(0)


def is_restart() -> bool:
    """Tell whether torchrun or Slurm is starting the same job again."""
    counts = ('TORCHELASTIC_RESTART_COUNT', 'SLURM_RESTART_COUNT')
    return any(int(os.environ.get(name, 0)) for name in counts)
