"""Result helpers shared by `eval`, `test` and `transfer`."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.dist import get_rank

from selfsup.checkpoints.work_dir import RESULT
from selfsup.config import storable
from selfsup.evaluation.analysis import write_curve
from selfsup.fileio import keep_earlier, read_result, write_atomic
from selfsup.models import Encoder
from selfsup.version import __version__


def describe_weights(encoder: Encoder) -> dict[str, Any]:
    """Return the result entries that identify the weights and the selfsup version."""
    return dict(
        weights=encoder.source,
        weights_fingerprint=encoder.fingerprint(),
        branch=encoder.branch,
        selfsup=__version__,
    )


def as_json(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return `result` with plain JSON types, as if read back from its file."""
    return json.loads(json.dumps(storable(result)))


def write_result(result: Mapping[str, Any], *paths: Path | None) -> None:
    """On rank 0, write `result` as JSON to each of `paths` that is not None."""
    text = json.dumps(storable(result), indent=2) + '\n'
    if get_rank() == 0:
        for path in filter(None, paths):
            write_atomic(path, text.encode())


def finish_work_dir(result: Mapping[str, Any], announce: bool = True) -> None:
    """On rank 0, write a model's result to its work dir, and `announce` what is there.

    An earlier result for other images or settings is kept under a new name.
    """
    if get_rank():
        return
    path = (folder := Path(result['work_dir'])) / RESULT
    if (earlier := read_result(path)) and any(
        earlier[key] != result[key]
        for key in ('val_data', 'settings', 'weights_fingerprint')
    ):
        keep_earlier(path)
    write_result(result, path)
    if 'validation' in result:
        write_curve(folder, result['validation'])
    if announce:
        print(
            f'The model, its scores and its worst mistakes are in {folder}. To use it:'
            f'\n  {predict_command(folder, result["metric"])}'
        )


def predict_command(work_dir: Path, metric: str) -> str:
    """Return the command that applies the model of a task with this main metric."""
    out = 'maps' if metric in ('mIoU', 'delta1') else 'predictions.csv'
    return shlex.join(['selfsup', 'predict', str(work_dir), 'IMAGES', '--out', out])
