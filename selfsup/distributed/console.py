"""Telling the user from one rank only."""

import sys
from collections.abc import Iterable
from typing import TypeVar

import torch.distributed as dist
from rich.console import Console
from rich.progress import track

T = TypeVar('T')


def _speaks() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def printable(text: str) -> str:
    """Escape the bytes of a file name that is not UTF-8."""
    return text.encode(errors='backslashreplace').decode()


def print_notes(*lines: str) -> None:
    """Print remarks on rank 0's standard error."""
    for line in lines if _speaks() else ():
        print(printable(line), file=sys.stderr)


def progress_bar(items: Iterable[T], text: str, total: int) -> Iterable[T]:
    """Show the progress through `items`, if rank 0 has a terminal."""
    console = Console(stderr=True)
    hidden = not (_speaks() and console.is_terminal)
    return track(items, text, total, console=console, transient=True, disable=hidden)
