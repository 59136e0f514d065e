"""Device selection, with clear errors for unusable GPUs and for out of memory."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

from selfsup.distributed.launchers import may_bind_gpus
from selfsup.distributed.ranks import local_rank, local_world_size
from selfsup.errors import UserError, one_line

_DEVICE_FILES = Path('/dev')
_PCI_DEVICES = Path('/sys/bus/pci/devices')
_NVIDIA, _DISPLAY_CONTROLLER = '0x10de', '0x03'  # a PCI vendor, and a PCI class
_CPU_HINT = 'pass --device cpu or set CUDA_VISIBLE_DEVICES= to use the CPU'
_chosen = ContextVar('device', default='auto')


@contextmanager
def chosen_device(device: str | torch.device | None) -> Iterator[None]:
    """Make `pick_device` return 'cpu', 'cuda' or 'cuda:N' during the block."""
    name = _chosen.get() if device is None else str(device)
    if not re.fullmatch(r'auto|cpu|cuda(:\d+)?', name):
        raise UserError(f'--device must be cpu, cuda or cuda:N, not {name!r}.')
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def pick_device() -> torch.device:
    """Select and return this rank's GPU, or the CPU if the machine has none."""
    kind, _, number = _chosen.get().partition(':')
    if kind == 'cpu':
        return torch.device('cpu')
    if not torch.cuda.is_available():
        _check_for_unusable_gpu()
        if kind == 'cuda':
            raise UserError('--device asks for a GPU, but torch sees none.')
        return torch.device('cpu')
    gpus, index = torch.cuda.device_count(), local_rank()
    if number:
        if local_world_size() > 1 or (index := int(number)) >= gpus:
            raise UserError(
                f'--device cuda:{number} needs one rank, and a number below {gpus}. '
                'For several ranks, choose GPUs with CUDA_VISIBLE_DEVICES.'
            )
    elif gpus == 1 and may_bind_gpus():
        index = 0  # After the rendezvous, the ranks check that their GPUs differ.
    elif local_world_size() > gpus:
        raise UserError(
            f'{local_world_size()} ranks were started on a node with {gpus} GPU(s). '
            f'Start at most {gpus}, or {_CPU_HINT}.'
        )
    device = torch.device('cuda', index)
    _check_kernels_run(device)
    return device


def _check_for_unusable_gpu() -> None:
    visible = os.environ.get('CUDA_VISIBLE_DEVICES')
    if visible in ('', '-1', 'NoDevFiles'):  # Slurm sets the last in CPU-only jobs.
        return
    if any(_DEVICE_FILES.glob('nvidia[0-9]*')):
        fix = 'Install the CUDA build that matches the driver (see pytorch.org)'
        if visible and torch.version.cuda:
            fix += f', check that CUDA_VISIBLE_DEVICES={visible} names a GPU'
        raise UserError(
            f'This machine has a GPU that torch {torch.__version__} cannot use. '
            f'{fix}, or {_CPU_HINT}.'
        )
    # The GPU may belong to another container, so only warn.
    if (visible or _has_nvidia_card()) and local_rank() == 0:
        print(
            'Running on the CPU: no NVIDIA driver gives this process a GPU. Install '
            'one, or start the container with `--gpus all`. To silence this, '
            f'{_CPU_HINT}.',
            file=sys.stderr,
        )


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name('class').read_text().startswith(_DISPLAY_CONTROLLER)
        for vendor in _PCI_DEVICES.glob('*/vendor')
    )


def _check_kernels_run(device: torch.device) -> None:
    """Run one kernel: torch reports a GPU as available even with no kernels for it."""
    try:
        torch.cuda.set_device(device)
        (torch.ones(1, device=device) + 1).item()
    except RuntimeError as error:
        reason = one_line(str(error).partition('\n')[0])
        if 'no kernel image' not in reason:
            raise UserError(
                f'GPU {device.index} cannot be used ({reason}). Check with nvidia-smi '
                f'whether another process is using it, or {_CPU_HINT}.'
            ) from error
        major, minor = torch.cuda.get_device_capability(device)
        raise UserError(
            f'torch {torch.__version__} has no kernels for the '
            f'{torch.cuda.get_device_name(device)} (sm_{major}{minor}); it supports '
            f'{", ".join(torch.cuda.get_arch_list())}. Install a build for this GPU '
            f'(see pytorch.org), or {_CPU_HINT}.'
        ) from error


def free_gpu_memory(device: torch.device) -> int:
    """Return the GPU bytes available to this process, including those it reserved."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


@contextmanager
def explain_out_of_memory(fix: str) -> Iterator[None]:
    """Convert a GPU or CPU out-of-memory error to a `UserError` that suggests `fix`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_cpu = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise UserError(f'The device ran out of memory. Try {fix}.') from error
