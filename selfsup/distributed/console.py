"""Console output from rank 0 only."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch.distributed as dist
from rich.console import Console
from rich.progress import track
from rich.text import Text


def _is_rank0() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def printable(text: str) -> str:
    """Escape the non-UTF-8 bytes that file names in `text` may contain."""
    return text.encode(errors='backslashreplace').decode()


def print_notes(*lines: str) -> None:
    """Print `lines` to standard error, on rank 0 only."""
    if _is_rank0():
        for line in lines:
            print(printable(line), file=sys.stderr)


def progress_bar[T](items: Iterable[T], text: str, total: int) -> Iterable[T]:
    """Iterate over `items` with a progress bar, shown on rank 0 in a terminal."""
    console = Console(stderr=True)
    hidden = not (_is_rank0() and console.is_terminal)
    return track(items, text, total, console=console, transient=True, disable=hidden)


def spinner(text: str) -> AbstractContextManager:
    """Return a context during which rank 0 shows `text` and a spinner in a terminal."""
    console = Console(stderr=True)
    is_shown = _is_rank0() and console.is_terminal
    return console.status(Text(text)) if is_shown else nullcontext()
