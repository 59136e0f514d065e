"""Starting and ending the process group, on GPUs or CPUs.

MMEngine's `init_dist` is not used because it assumes CUDA.
"""

import itertools
import json
import os
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from selfsup.distributed.devices import chosen_device, pick_device
from selfsup.distributed.launchers import adopt_launcher, may_bind_gpus
from selfsup.distributed.limits import cores_per_rank
from selfsup.distributed.network import interface_of, is_loopback, route_to
from selfsup.distributed.ranks import launched_world_size, local_world_size, timeout
from selfsup.errors import UserError, explain_dead_workers, one_line

# Without peer-to-peer access between GPUs, NCCL keeps its buffers in /dev/shm. This
# covers its default of 4 MB per buffer, with several channels and protocols.
_NCCL_SHARED_BYTES_PER_RANK = 64 * 10**6
_groups_started = itertools.count()


def init_distributed() -> torch.device:
    """Return this rank's device, and join a process group if several ranks started."""
    if not dist.is_initialized():
        adopt_launcher()
    device = pick_device()
    if launched_world_size() > 1 and not dist.is_initialized():
        _set_thread_counts()
        _start_group(device)
    return device


@contextmanager
def process_group_scope(device: str | torch.device | None = None) -> Iterator[None]:
    """On exit, destroy any process group that was started inside the block.

    It also converts the error of a dead data loader worker to `LoaderFailed`.

    Args:
        device: The user's choice of device for the block, if any.
    """
    was_initialized = dist.is_initialized()
    with chosen_device(device):
        with explain_dead_workers():
            yield
        # Skipped after an error: it would wait for ranks stuck in a collective.
        if dist.is_initialized() and not was_initialized:
            _barrier(pick_device())
            dist.destroy_process_group()


@contextmanager
def distributed_context(
    device: str | torch.device | None = None,
) -> Iterator[torch.device]:
    """Yield this rank's device. A process group started for the block ends with it."""
    with process_group_scope(device):
        yield init_distributed()


def _set_thread_counts() -> None:
    cores = max(1, cores_per_rank())
    if 'OMP_NUM_THREADS' not in os.environ:
        torch.set_num_threads(cores)
    # By default, each rank would start one compile worker per core of the node.
    os.environ.setdefault('TORCHINDUCTOR_COMPILE_THREADS', str(min(cores, 8)))


def _start_group(device: torch.device) -> None:
    if missing := sorted({'RANK', 'MASTER_ADDR', 'MASTER_PORT'} - set(os.environ)):
        raise UserError(
            f'WORLD_SIZE is {launched_world_size()}, but {", ".join(missing)} is not '
            'set. Start the ranks with tools/dist_train.sh, torchrun or srun, or '
            'unset WORLD_SIZE.'
        )
    on_gpu = device.type == 'cuda'
    if on_gpu:
        _check_shared_memory()
    own_address, master_address = route_to(os.environ['MASTER_ADDR'])
    gpu = torch.cuda.get_device_properties(device).uuid if on_gpu else None
    info = dict(master=master_address, gpu=gpu and str(gpu), host=socket.gethostname())
    store, rank, all_info = _rendezvous(dict(info, command=sys.argv[1:]))
    _check_ranks_match(all_info)
    # The first node may resolve its own name to loopback, so also try the address
    # that the other nodes resolved it to.
    addresses = [own_address, *(each['master'] for each in all_info)]
    address = next((each for each in addresses if not is_loopback(each)), '127.0.0.1')
    if interface := interface_of(address):
        os.environ.setdefault('GLOO_SOCKET_IFNAME', interface)
    dist.init_process_group(
        'nccl' if on_gpu else 'gloo',
        store=store,
        rank=rank,
        world_size=len(all_info),
        timeout=timeout(),
    )
    _barrier(device)  # Make NCCL allocate before free memory is measured.


def _barrier(device: torch.device) -> None:
    dist.all_reduce(done := torch.zeros(1, device=device))
    done.item()


def _check_shared_memory() -> None:
    if local_world_size() == 1 or os.environ.get('NCCL_SHM_DISABLE') == '1':
        return
    # Use the total size: ranks that started earlier may already use some of it.
    size = shutil.disk_usage('/dev/shm').total
    if size < (needed := local_world_size() * _NCCL_SHARED_BYTES_PER_RANK):
        raise UserError(
            f'/dev/shm holds {size / 1e6:.0f} MB, and NCCL may need {needed / 1e6:.0f} '
            f'MB for {local_world_size()} GPUs. Start the container with '
            '`--shm-size 8g`, or set NCCL_SHM_DISABLE=1, which can be slower.'
        )


def _rendezvous(info: dict[str, Any]) -> tuple[dist.Store, int, list[dict[str, Any]]]:
    """Exchange rank information through the store, without gloo or NCCL.

    Returns the store, this rank, and the `info` of every rank.
    """
    try:
        store, rank, ranks = next(dist.rendezvous('env://', timeout=timeout()))
        # Use a new prefix: torchrun's store keeps the previous group's addresses.
        store = dist.PrefixStore(f'selfsup{next(_groups_started)}', store)
        store.set(f'rank{rank}', json.dumps(info))
        all_info = [json.loads(store.get(f'rank{each}')) for each in range(ranks)]
    except dist.DistError as error:
        raise UserError(
            f'The {launched_world_size()} ranks could not connect at '
            f'{os.environ["MASTER_ADDR"]}:{os.environ["MASTER_PORT"]} '
            f'({one_line(error)}). Check that torchrun, srun or mpirun started all of '
            'them, and that the port is free.'
        ) from error
    return store, rank, all_info


def _check_ranks_match(all_info: list[dict[str, Any]]) -> None:
    if may_bind_gpus() and len({tuple(each['command']) for each in all_info}) > 1:
        raise UserError(
            'The tasks were given different arguments, so they cannot train one run '
            'together. If they are separate runs, pass --launcher none.'
        )
    cpu_hosts = sorted({each['host'] for each in all_info if not each['gpu']})
    gpus = [(each['host'], each['gpu']) for each in all_info if each['gpu']]
    if gpus and cpu_hosts:
        raise UserError(
            f'Some ranks have a GPU, and those on {", ".join(cpu_hosts)} have none.'
        )
    if len(set(gpus)) < len(gpus):
        raise UserError(
            f'{len(gpus)} ranks share {len(set(gpus))} GPU(s). Request one GPU per '
            'task, as with `srun --gpus-per-node N --ntasks-per-node N`.'
        )
