"""What this machine offers, and the faults of an installation that have a mend."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING

from selfsup.errors import UserError

if TYPE_CHECKING:
    import torch

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_PR_SET_PDEATHSIG = 1
_MMCV_PACKAGES = ('mmcv', 'mmcv-lite', 'mmcv-full', 'onedl-mmcv')
_FIRST_GPU = Path('/dev/nvidia0')
_CONTAINER_LIMIT = Path('/sys/fs/cgroup/memory.max')


def check_installation() -> None:
    """Explain clashing mmcv packages or a missing libGL before an import trips."""
    found = [name for name in _MMCV_PACKAGES if any(metadata.distributions(name=name))]
    if len(found) > 1:
        raise UserError(
            f"{' and '.join(found)} are both installed and overwrite each other's "
            f'files. Run `pip uninstall {" ".join(found)}`, then install one of them.'
        )
    try:
        import_module('cv2')
    except ImportError as error:
        if '.so' not in str(error):
            raise
        raise UserError(
            f'OpenCV lacks a system library ({error}). Run `apt-get install libgl1 '
            'libglib2.0-0`, or replace opencv-python with opencv-python-headless.'
        ) from error


def prepare_mmpretrain() -> None:
    """Call this before importing mmpretrain's models or data sets.

    With pycocotools and transformers installed, mmpretrain 1.2 imports its language
    models too, and those crash on transformers 5. We use none of them.
    """
    installed = metadata.distributions(name='transformers')
    if any(int(each.version.partition('.')[0]) >= 5 for each in installed):
        from mmpretrain.utils import dependency

        dependency.WITH_MULTIMODAL = False


def usable_cores() -> int:
    """Count the cores that affinity and a container's quota leave to this process."""
    import joblib

    return joblib.cpu_count()


def host_memory() -> int:
    """Return the bytes that are free, within any container's limit."""
    import psutil

    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else 'max'
    free = psutil.virtual_memory().available
    return free if limit == 'max' else min(free, int(limit) - own_memory('VmRSS'))


def own_memory(key: str) -> int:
    """Return this process's resident bytes: 'VmRSS' now, or 'VmHWM' at their peak."""
    status = Path('/proc/self/status').read_text()  # psutil has no peak.
    return 1024 * int(status.partition(f'{key}:')[2].split()[0])


def restart_peak_memory() -> None:
    with suppress(OSError):  # Some sandboxes lack it; the peak is then an earlier one.
        Path('/proc/self/clear_refs').write_text('5')


def local_rank() -> int:
    return int(os.environ.get('LOCAL_RANK', 0))


def local_ranks() -> int:
    """Count the ranks that share this node."""
    return int(os.environ.get('LOCAL_WORLD_SIZE', 1))


def die_with_parent() -> None:
    """A killed torchrun would leave its ranks running, and holding the work dir."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def pick_device() -> 'torch.device':
    """Return this rank's GPU, or the CPU if the machine has none."""
    import torch

    if torch.cuda.is_available():
        if local_ranks() > (gpus := torch.cuda.device_count()):
            raise UserError(
                f'{local_ranks()} ranks were started on a node with {gpus} GPU(s). '
                f'Start at most {gpus}, or set CUDA_VISIBLE_DEVICES= to use the CPU.'
            )
        return torch.device('cuda', local_rank())
    hidden = os.environ.get('CUDA_VISIBLE_DEVICES') in ('', '-1')
    if _FIRST_GPU.exists() and not hidden:
        raise UserError(
            f'This machine has a GPU that torch {torch.__version__} cannot use. '
            'Install the CUDA build that suits the driver (see pytorch.org), or set '
            'CUDA_VISIBLE_DEVICES= to use the CPU.'
        )
    return torch.device('cpu')


@contextmanager
def out_of_memory_means(mend: str) -> Iterator[None]:
    """Turn a device's running out of memory into advice to pass `mend`."""
    import torch

    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_cpu = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise UserError(f'The device ran out of memory. Try {mend}.') from error
