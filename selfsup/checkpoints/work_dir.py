"""The checkpoints of a run. Their names alone say which is the last."""

import re
from pathlib import Path

from selfsup.files import PARTIAL_SUFFIX


def checkpoint_path(work_dir: Path, step: int) -> Path:
    return work_dir / f'step_{step}.pth'


def list_checkpoints(work_dir: Path) -> list[Path]:
    """List a run's checkpoints, oldest first."""
    matches = (re.fullmatch(r'step_(\d+)\.pth', p.name) for p in work_dir.glob('*.pth'))
    steps = sorted((int(match[1]), match[0]) for match in matches if match)
    return [work_dir / name for _, name in steps]


def prune(work_dir: Path, keep: int | None) -> None:
    """Delete all but the newest `keep` checkpoints, and what a killed save left."""
    old = list_checkpoints(work_dir)[:-keep] if keep else []
    for path in (*old, *work_dir.glob(f'.step_*{PARTIAL_SUFFIX}')):
        path.unlink()
