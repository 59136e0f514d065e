"""Setting this process up as a rank. MMEngine's `init_dist` assumes CUDA."""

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

from selfsup.distributed.devices import pick_device
from selfsup.distributed.launchers import adopt_launcher, may_bind_gpus
from selfsup.distributed.limits import cores_per_rank
from selfsup.distributed.network import interface_of, is_loopback, route_to
from selfsup.distributed.ranks import launched_ranks, local_ranks, timeout
from selfsup.errors import UserError, explain_dead_workers, one_line

# Without direct access between GPUs, NCCL's buffers lie in /dev/shm. This allows for
# its default of 4 MB a buffer, with several channels and protocols.
_NCCL_SHARED_BYTES_PER_RANK = 64 * 10**6
_groups_started = itertools.count()


def init_distributed() -> torch.device:
    """Return this rank's device, and join a process group if several ranks started."""
    if not dist.is_initialized():
        adopt_launcher()
    device = pick_device()
    if launched_ranks() > 1 and not dist.is_initialized():
        _share_cores()
        _start_group(device)
    return device


@contextmanager
def process_group_scope() -> Iterator[None]:
    """At the end of the block, leave any process group that was started inside it."""
    was_initialized = dist.is_initialized()
    with explain_dead_workers():
        yield
    # Not after an error: it would wait for ranks that are stuck in a collective.
    if dist.is_initialized() and not was_initialized:
        _wait_for_all(pick_device())
        dist.destroy_process_group()


@contextmanager
def distributed_context() -> Iterator[torch.device]:
    """Yield this rank's device, in a process group that ends with the block."""
    with process_group_scope():
        yield init_distributed()


def _share_cores() -> None:
    cores = max(1, cores_per_rank())
    if 'OMP_NUM_THREADS' not in os.environ:
        torch.set_num_threads(cores)
    # Each rank would start a compile process for every core of the node.
    os.environ.setdefault('TORCHINDUCTOR_COMPILE_THREADS', str(min(cores, 8)))


def _start_group(device: torch.device) -> None:
    if missing := sorted({'RANK', 'MASTER_ADDR', 'MASTER_PORT'} - set(os.environ)):
        raise UserError(
            f'WORLD_SIZE is {launched_ranks()}, but {", ".join(missing)} is not set. '
            'Start the ranks with tools/dist_train.sh, torchrun or srun, or unset it.'
        )
    on_gpu = device.type == 'cuda'
    if on_gpu:
        _check_shared_memory()
    own_address, master_address = route_to(os.environ['MASTER_ADDR'])
    gpu = torch.cuda.get_device_properties(device).uuid if on_gpu else None
    own = dict(master=master_address, gpu=gpu and str(gpu), host=socket.gethostname())
    store, rank, everyone = _meet(dict(own, command=sys.argv[1:]))
    _check_ranks_match(everyone)
    # The first node may know itself by a loopback address; the others know better.
    addresses = [own_address, *(each['master'] for each in everyone)]
    address = next((each for each in addresses if not is_loopback(each)), '127.0.0.1')
    if interface := interface_of(address):
        os.environ.setdefault('GLOO_SOCKET_IFNAME', interface)
    dist.init_process_group(
        'nccl' if on_gpu else 'gloo',
        store=store,
        rank=rank,
        world_size=len(everyone),
        timeout=timeout(),
    )
    _wait_for_all(device)  # NCCL takes its memory now, before what is free is measured.


def _wait_for_all(device: torch.device) -> None:
    dist.all_reduce(done := torch.zeros(1, device=device))
    done.item()


def _check_shared_memory() -> None:
    if local_ranks() == 1 or os.environ.get('NCCL_SHM_DISABLE') == '1':
        return
    # The size, not what is free: ranks that came earlier may have taken their part.
    size = shutil.disk_usage('/dev/shm').total
    if size < (needed := local_ranks() * _NCCL_SHARED_BYTES_PER_RANK):
        raise UserError(
            f'/dev/shm holds {size / 1e6:.0f} MB, and NCCL may need {needed / 1e6:.0f} '
            f'MB for {local_ranks()} GPUs. Start the container with `--shm-size 8g`, '
            'or set NCCL_SHM_DISABLE=1, which can be slower.'
        )


def _meet(own: dict[str, Any]) -> tuple[dist.Store, int, list[dict[str, Any]]]:
    """Exchange descriptions through the store, which needs neither gloo nor NCCL."""
    try:
        store, rank, ranks = next(dist.rendezvous('env://', timeout=timeout()))
        # torchrun's store outlives a group, and would give the last one's addresses.
        store = dist.PrefixStore(f'selfsup{next(_groups_started)}', store)
        store.set(f'rank{rank}', json.dumps(own))
        everyone = [json.loads(store.get(f'rank{each}')) for each in range(ranks)]
    except dist.DistError as error:
        raise UserError(
            f'The {launched_ranks()} ranks did not meet at {os.environ["MASTER_ADDR"]}:'
            f'{os.environ["MASTER_PORT"]} ({one_line(error)}). Check that torchrun, '
            'srun or mpirun started all of them, and that the port is free.'
        ) from error
    return store, rank, everyone


def _check_ranks_match(everyone: list[dict[str, Any]]) -> None:
    if may_bind_gpus() and len({tuple(each['command']) for each in everyone}) > 1:
        raise UserError(
            'The tasks were given different arguments, so they cannot train one run '
            'together. If they are separate runs, pass --launcher none.'
        )
    without = sorted({each['host'] for each in everyone if not each['gpu']})
    gpus = [(each['host'], each['gpu']) for each in everyone if each['gpu']]
    if gpus and without:
        raise UserError(
            f'Some ranks have a GPU, and those on {", ".join(without)} have none.'
        )
    if len(set(gpus)) < len(gpus):
        raise UserError(
            f'{len(gpus)} ranks share {len(set(gpus))} GPU(s). Ask for a GPU for each '
            'task, as with `srun --gpus-per-node N --ntasks-per-node N`.'
        )
