"""torchrun for the `selfsup` command: it restarts what failed, and nothing else.

torchrun's agent runs in a thread. On the main one it would answer a signal by killing
the ranks within 30 s, and it would restart a job that ended on a user's mistake.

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

from selfsup.cli.main import FINAL_STATUS
from selfsup.cli.parser import parse_arguments
from selfsup.distributed.limits import usable_cores
from selfsup.distributed.network import route_to
from selfsup.distributed.ranks import STOP_SIGNALS
from selfsup.errors import UserError

_POLL_SECONDS = 0.05


def launch(torchrun_options: list[str], command: list[str]) -> int:
    """Run the ranks of this node, and return the exit status."""
    parse_arguments(command)  # A typo need not wait for the ranks to start.

    from torch.distributed import run

    # The `--` keeps torchrun from reading the verb's options as short forms of its own.
    options = run.parse_args([*torchrun_options, '--module', '--', 'selfsup', *command])
    if not options.nproc_per_node.isdigit() or int(options.nproc_per_node) < 1:
        raise UserError(
            f'The number of ranks must be 1 or more, not {options.nproc_per_node!r}.'
        )
    if options.rdzv_endpoint and not options.local_addr:
        # torchrun would give the others this node's name, which they may not know.
        master = options.rdzv_endpoint.rpartition(':')[0].strip('[]')
        options.local_addr = route_to(master)[0]
    threads = max(1, usable_cores() // int(options.nproc_per_node))
    os.environ.setdefault('OMP_NUM_THREADS', str(threads))
    # In the agent's own store, restarted ranks would find the dead ones' addresses.
    os.environ['TORCH_DISABLE_SHARE_RDZV_TCP_STORE'] = '1'
    for name in ('multiprocessing.api', 'agent.server.api'):
        logging.getLogger(f'torch.distributed.elastic.{name}').disabled = True

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ[FINAL_STATUS] = str(final := Path(folder, 'status'))
        options.log_dir = folder
        outcome: Future[None] = Future()

        def agent() -> None:
            try:
                outcome.set_result(run.run(options))
            except Exception as error:
                outcome.set_exception(error)

        return _watch(threading.Thread(target=agent, daemon=True), outcome, final)


def _watch(agent: threading.Thread, outcome: Future[None], final: Path) -> int:
    received: list[int] = []
    told: list[psutil.Process] = []

    def pass_on(number: int, frame: Any) -> None:
        received.append(number)
        told[:] = psutil.Process().children()
        for rank in told:
            # Ranks take SIGTERM for the agent's, which is followed by a restart.
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(signal.SIGUSR1 if number == signal.SIGTERM else number)

    for number in STOP_SIGNALS:
        signal.signal(number, pass_on)
    agent.start()
    while not (wait([outcome], _POLL_SECONDS).done or final.is_symlink()):
        if received and not any(map(_is_alive, told)):
            break
    if final.is_symlink():
        time.sleep(_POLL_SECONDS)  # for a last message from another rank
    status = int(final.readlink().name) if final.is_symlink() else None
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
            f'The nodes did not meet, or lost each other ({type(error).__name__}). Run '
            'the command on each, with the same NNODES, MASTER_ADDR and PORT.'
        ) from error
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:  # Any other failure has been told by its rank.
            message = f'Rank {rank} was ended by {failure.signal_name()}.'
            if failure.exitcode == -signal.SIGKILL:
                message += (
                    " That usually means that the host's memory ran out. `selfsup "
                    'check` tells how much a run needs.'
                )
            raise UserError(message) from error
        return failure.exitcode
    return 0


def _leave(status: int) -> NoReturn:
    """Do not wait for the agent. Its ranks die with it."""
    for rank in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            rank.kill()
    sys.stdout.flush()
    os._exit(status)


if __name__ == '__main__':
    split = sys.argv.index('--')
    try:
        _leave(launch(sys.argv[1:split], sys.argv[split + 1 :]))
    except UserError as mistake:
        print(f'selfsup: error: {mistake}', file=sys.stderr, flush=True)
        _leave(1)
