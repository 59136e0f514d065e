"""Setting this process up as a rank. MMEngine's `init_dist` assumes CUDA."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from selfsup.environment import pick_device

# One rank scans the data or saves while the others wait.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)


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


def is_restart() -> bool:
    """Tell whether torchrun or Slurm is starting the same job again."""
    counts = ('TORCHELASTIC_RESTART_COUNT', 'SLURM_RESTART_COUNT')
    return any(int(os.environ.get(name, 0)) for name in counts)
