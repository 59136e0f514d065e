"""Choosing this rank's device, and explaining a GPU that cannot be used."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from selfsup.distributed.launchers import may_bind_gpus
from selfsup.distributed.ranks import local_rank, local_ranks
from selfsup.errors import UserError, one_line

_DEVICE_FILES = Path('/dev')
_PCI_DEVICES = Path('/sys/bus/pci/devices')
_NVIDIA, _DISPLAY_CONTROLLER = '0x10de', '0x03'  # a PCI vendor, and a PCI class
_USE_THE_CPU = 'set CUDA_VISIBLE_DEVICES= to use the CPU'


def pick_device() -> torch.device:
    """Select and return this rank's GPU, or the CPU if the machine has none."""
    if not torch.cuda.is_available():
        _check_no_gpu_is_missed()
        return torch.device('cpu')
    gpus, index = torch.cuda.device_count(), local_rank()
    if gpus == 1 and may_bind_gpus():
        index = 0  # The ranks compare their GPUs once they have met.
    elif local_ranks() > gpus:
        raise UserError(
            f'{local_ranks()} ranks were started on a node with {gpus} GPU(s). '
            f'Start at most {gpus}, or {_USE_THE_CPU}.'
        )
    device = torch.device('cuda', index)
    _check_kernels_run(device)
    return device


def _check_no_gpu_is_missed() -> None:
    wanted = os.environ.get('CUDA_VISIBLE_DEVICES')
    if wanted in ('', '-1', 'NoDevFiles'):  # The last is Slurm's, in a job with no GPU.
        return
    if any(_DEVICE_FILES.glob('nvidia[0-9]*')):
        fix = 'Install the CUDA build that suits the driver (see pytorch.org)'
        if wanted and torch.version.cuda:
            fix += f', check that CUDA_VISIBLE_DEVICES={wanted} names a GPU'
        raise UserError(
            f'This machine has a GPU that torch {torch.__version__} cannot use. '
            f'{fix}, or {_USE_THE_CPU}.'
        )
    # Such a card may belong to another container, so it is no reason to stop.
    if (wanted or _has_nvidia_card()) and local_rank() == 0:
        print(
            'Running on the CPU: no NVIDIA driver gives this process a GPU. Install '
            'one, or start the container with `--gpus all`. To silence this, '
            f'{_USE_THE_CPU}.',
            file=sys.stderr,
        )


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name('class').read_text().startswith(_DISPLAY_CONTROLLER)
        for vendor in _PCI_DEVICES.glob('*/vendor')
    )


def _check_kernels_run(device: torch.device) -> None:
    """torch calls a card available even if it was built with no kernels for it."""
    try:
        torch.cuda.set_device(device)
        (torch.ones(1, device=device) + 1).item()
    except RuntimeError as error:
        reason = one_line(str(error).partition('\n')[0])
        if 'no kernel image' not in reason:
            raise UserError(
                f'GPU {device.index} cannot be used ({reason}). See with nvidia-smi '
                f'whether another process holds it, or {_USE_THE_CPU}.'
            ) from error
        major, minor = torch.cuda.get_device_capability(device)
        raise UserError(
            f'torch {torch.__version__} has no kernels for the '
            f'{torch.cuda.get_device_name(device)} (sm_{major}{minor}); it supports '
            f'{", ".join(torch.cuda.get_arch_list())}. Install a build for this card '
            f'(see pytorch.org), or {_USE_THE_CPU}.'
        ) from error


def free_gpu_memory(device: torch.device) -> int:
    """Return the bytes that this process could hold, its own tensors included."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


@contextmanager
def explain_out_of_memory(fix: str) -> Iterator[None]:
    """Turn a device's running out of memory into the advice to try `fix`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_cpu = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise UserError(f'The device ran out of memory. Try {fix}.') from error
