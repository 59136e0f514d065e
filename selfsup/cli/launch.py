"""A torchrun wrapper for `selfsup` that restarts ranks only after transient failures.

torchrun's agent runs in a background thread. In the main thread, it would kill the
ranks within 30 s of a signal, and would restart a job that failed with a user error.

Usage: python -m selfsup.cli.launch [torchrun options] -- VERB [options]
"""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from selfsup.cli.arguments import parse_arguments
from selfsup.cli.main import FINAL_STATUS
from selfsup.distributed.limits import usable_cores
from selfsup.distributed.network import route_to
from selfsup.distributed.ranks import STOP_SIGNALS
from selfsup.errors import UserError

_POLL_SECONDS = 0.05


def launch(torchrun_options: list[str], command: list[str]) -> int:
    """Run the ranks of this node, and return the exit status.

    Args:
        torchrun_options: Arguments for torchrun, such as `--nproc-per-node`.
        command: Arguments for `selfsup`, starting with the subcommand.
    """
    parse_arguments(command)  # Report a typo before starting the ranks.

    from torch.distributed import run

    # `--` stops torchrun from parsing the command's options as its abbreviated ones.
    options = run.parse_args([*torchrun_options, '--module', '--', 'selfsup', *command])
    if not options.nproc_per_node.isdigit() or int(options.nproc_per_node) < 1:
        raise UserError(
            f'The number of ranks must be 1 or more, not {options.nproc_per_node!r}.'
        )
    if options.rdzv_endpoint and not options.local_addr:
        # By default torchrun sends the hostname, which other nodes may not resolve.
        master = options.rdzv_endpoint.rpartition(':')[0].strip('[]')
        options.local_addr = route_to(master)[0]
    threads = max(1, usable_cores() // int(options.nproc_per_node))
    os.environ.setdefault('OMP_NUM_THREADS', str(threads))
    # In the agent's shared store, restarted ranks would read stale addresses.
    os.environ['TORCH_DISABLE_SHARE_RDZV_TCP_STORE'] = '1'
    for name in ('multiprocessing.api', 'agent.server.api'):
        logging.getLogger(f'torch.distributed.elastic.{name}').disabled = True

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ[FINAL_STATUS] = str(status_link := Path(folder, 'status'))
        options.log_dir = folder
        outcome: Future[None] = Future()

        def agent() -> None:
            try:
                outcome.set_result(run.run(options))
            except Exception as error:
                outcome.set_exception(error)

        return _watch(threading.Thread(target=agent, daemon=True), outcome, status_link)


def _watch(agent: threading.Thread, outcome: Future[None], status_link: Path) -> int:
    """Run the agent, forward stop signals to the ranks, and return the exit status."""
    received: list[int] = []
    signalled: list[psutil.Process] = []

    def forward_signal(number: int, frame: Any) -> None:
        received.append(number)
        signalled[:] = psutil.Process().children()
        for rank in signalled:
            # Send SIGTERM as SIGUSR1: to a rank, SIGTERM means the agent restarts it.
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(signal.SIGUSR1 if number == signal.SIGTERM else number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward_signal)
    agent.start()
    while not (wait([outcome], _POLL_SECONDS).done or status_link.is_symlink()):
        if received and not any(map(_is_alive, signalled)):
            break
    if status_link.is_symlink():
        time.sleep(_POLL_SECONDS)  # Let another rank finish printing its message.
    status = int(status_link.readlink().name) if status_link.is_symlink() else None
    if received and status != 1:
        return 128 + received[0]
    return _status_of(outcome) if status is None else status


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _status_of(outcome: Future[None]) -> int:
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    try:
        outcome.result()
    except (RendezvousError, DistError) as error:
        raise UserError(
            'The nodes could not connect, or lost their connection '
            f'({type(error).__name__}). Run the command on each node, with the same '
            'NNODES, MASTER_ADDR and PORT.'
        ) from error
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:  # A rank prints any other failure itself.
            message = f'Rank {rank} was ended by {failure.signal_name()}.'
            if failure.exitcode == -signal.SIGKILL:
                message += (
                    " That usually means that the host's memory ran out. `selfsup "
                    'check` estimates how much a run needs.'
                )
            raise UserError(message) from error
        return failure.exitcode
    return 0


def _exit(status: int) -> NoReturn:
    """Kill the ranks and exit, without waiting for the agent thread."""
    for rank in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            rank.kill()
    sys.stdout.flush()
    os._exit(status)


if __name__ == '__main__':
    split = sys.argv.index('--')
    try:
        _exit(launch(sys.argv[1:split], sys.argv[split + 1 :]))
    except UserError as error:
        print(f'selfsup: error: {error}', file=sys.stderr, flush=True)
        _exit(1)
