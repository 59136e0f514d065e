"""Repeat a finished transfer run without its pretraining."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfsup.checkpoints.weights import read_weights, untrained
from selfsup.checkpoints.work_dir import MODEL
from selfsup.config import load_transfer_config
from selfsup.distributed.console import print_notes
from selfsup.errors import UserError
from selfsup.evaluation.transfer.run import run_transfer

FOLDER = 'baseline'
_MAX_IMAGES = 100_000  # seen in training. A longer run is for the user to start.
# The other keys, such as hooks and imports, could run code that the work dir names.
_RECIPE_KEYS = (
    'accumulate',
    'auto_scale_lr',
    'compile',
    'data',
    'find_unused_parameters',
    'model',
    'norm_eval',
    'optim_wrapper',
    'param_scheduler',
    'pipeline',
    'precision',
    'preprocess',
    'randomness',
    'test_view',
    'train_cfg',
    'train_dataloader',
)
_HOOKS = dict(
    checkpoint=dict(type='CheckpointHook', interval=None, max_keep_ckpts=1),
    monitor=None,
    collapse=None,
)
_BY_HAND = (
    'Run the same `selfsup transfer` command with other WEIGHTS, and pass both work '
    'dirs to `selfsup report`.'
)


def train_baseline(
    work_dir: Path, result: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Train in `work_dir/baseline`, or resume there. Return a name and the result.

    The backbone is the one that the run's weights were adapted from, or else untrained.
    """
    values = {k: v for k, v in result['settings'].items() if k in _RECIPE_KEYS}
    length = values['train_cfg']
    seen = (length.get('max_iters') or 0) * values['train_dataloader']['batch_size']
    if (seen or length['max_epochs'] * result['data']['images']) > _MAX_IMAGES:
        raise UserError(
            f'{work_dir} is too long a run to repeat for a report. {_BY_HAND}'
        )
    if result['branch'] == 'untrained':
        raise UserError(f'{work_dir} started from untrained weights. {_BY_HAND}')
    _check_names(values['model'] | dict(backbone=None), work_dir)
    _check_names(values | dict(model=None), work_dir)
    if start := result['pretrained_from']:
        name, weights = 'the weights that pretraining started from', read_weights(start)
    else:
        own = read_weights(work_dir / MODEL)
        name, seed = 'an untrained backbone', values['randomness']['seed']
        weights = untrained(
            own.config, own.preprocessing, seed, 'untrained', own.imports
        )
    rate = values['model']['backbone'].get('drop_path_rate')
    values['model'] = values['model'] | dict(backbone=dict(drop_path_rate=rate))
    folder = work_dir / FOLDER
    cfg = load_transfer_config(dict(values, default_hooks=_HOOKS, work_dir=str(folder)))
    print_notes(
        f'Training the same task on {name}, in {folder}. It takes as long as the run '
        'did.'
    )
    data, val_data = result['folders']
    return name, run_transfer(
        cfg,
        result['config'],
        weights,
        data,
        val_data,
        None,
        True,
        None,
        None,
        announce=False,
    )


def _check_names(value: Any, work_dir: Path) -> None:
    """Raise if a stored config has a name that a registry would import."""
    if isinstance(value, dict):
        name = str(value.get('type', 'none'))
        if '_scope_' in value or not re.fullmatch(r'(torchvision\.)?\w+', name):
            raise UserError(
                f'{work_dir} uses {name}, which a report does not import. {_BY_HAND}'
            )
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _check_names(item, work_dir)
