"""The `selfsup` command: parses arguments, calls the API and prints an error once."""

import errno
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import selfsup
from selfsup.cli.arguments import parse_arguments, parse_options
from selfsup.distributed.launchers import LAUNCHER
from selfsup.distributed.ranks import die_with_parent, launched_world_size
from selfsup.errors import Stopped, UserError, is_transient

# The launcher sets this variable to a path. To exit without a restart, a rank creates
# a symlink there whose target is its exit status.
FINAL_STATUS = 'SELFSUP_FINAL_STATUS'


def _run(argv: Sequence[str] | None) -> None:
    arguments = parse_arguments(argv)
    if launcher := arguments.pop('launcher', None):
        os.environ[LAUNCHER] = launcher
    function = getattr(selfsup, arguments.pop('function'))
    if 'cfg_options' in arguments:
        arguments['cfg_options'] = parse_options(arguments['cfg_options'])
    function(**arguments)


def _first_to_fail() -> bool:
    """Return whether this is the first rank on its node to fail.

    Only that rank prints its error: the others have the same one, or fail because of
    it.
    """
    if not (error_file := os.environ.get('TORCHELASTIC_ERROR_FILE')):
        return True
    try:
        # torchrun gives each rank a folder inside one that is new for each attempt.
        (Path(error_file).parents[1] / 'selfsup_failed').touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _exit(status: int, final: bool) -> NoReturn:
    """Exit with `status`. If `final`, signal the launcher not to restart the ranks."""
    if 'TORCHELASTIC_ERROR_FILE' not in os.environ and launched_world_size() == 1:
        sys.exit(status)
    with suppress(OSError):  # The disk may be full.
        sys.stdout.flush()
        sys.stderr.flush()
    if final and (path := os.environ.get(FINAL_STATUS)):
        with suppress(OSError):  # The launcher may be gone, or the link may exist.
            Path(path).symlink_to(str(status))
    # The process group is still up, and its threads may abort an orderly shutdown.
    os._exit(status)


def _print_error(error: Exception) -> None:
    is_expected = isinstance(error, UserError | OSError)
    if not is_expected or os.environ.get('SELFSUP_TRACEBACK'):
        traceback.print_exc()
        return
    hint = ''
    if getattr(error, 'errno', None) in (errno.ENOSPC, errno.EDQUOT):
        hint = '. Free some space; --resume continues a run from its last checkpoint.'
    print(f'selfsup: error: {error}{hint}', file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the `selfsup` command with `argv`, which defaults to `sys.argv[1:]`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # File names may not be valid UTF-8.
        sys.stdout.reconfigure(errors='backslashreplace')
    if 'TORCHELASTIC_ERROR_FILE' in os.environ:
        die_with_parent()  # Otherwise orphaned ranks would keep the work dir locked.
    try:
        _run(argv)
    except KeyboardInterrupt:
        _exit(128 + signal.SIGINT, final=True)
    except Stopped as stop:  # torchrun sends SIGTERM before it restarts the ranks.
        _exit(128 + stop.number, final=stop.number != signal.SIGTERM)
    except Exception as error:
        if is_first := _first_to_fail():
            _print_error(error)
        _exit(1, final=is_first and not is_transient(error))
