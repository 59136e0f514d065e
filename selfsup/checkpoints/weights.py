"""From any WEIGHTS to an encoder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from selfsup.checkpoints.formats import reading, timm
from selfsup.checkpoints.formats.declared import split_options
from selfsup.checkpoints.formats.safe_load import safe_load
from selfsup.checkpoints.formats.selfsup import (
    FORMAT,
    is_intact,
    read_checkpoint,
    restore_encoder,
)
from selfsup.checkpoints.work_dir import newest_checkpoint
from selfsup.config.load import check_backbone, custom_imports, load_config
from selfsup.distributed.console import print_notes
from selfsup.errors import UserError, construct
from selfsup.models.backbones import build_backbone
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess


def read_weights(
    weights: str | Path,
    branch: str | None = None,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> Encoder:
    """Return the encoder of `weights`. `seed` and `options` are for `random:`."""
    source = str(weights)
    kind, _, name = source.partition(':')
    if branch and name and kind in ('random', 'timm', 'hf'):
        raise UserError(f'{source} is one network. Leave --branch out.')
    with torch.random.fork_rng(devices=[]):  # Building draws initial weights.
        if kind == 'random' and name:
            cfg = load_config(name, options or {}).to_dict()
            check_backbone(cfg)
            seed = cfg['randomness']['seed'] if seed is None else seed
            preprocessing = construct(Preprocess, cfg['preprocess'], 'preprocess')
            config, imports = cfg['model']['backbone'], custom_imports(cfg)
            return untrained(config, preprocessing, seed, source, imports)
        if kind == 'timm' and name:
            return timm.read_published(name)
        if kind == 'hf' and name:
            return reading.read_hub(name)
        path, stated = split_options(source)
        if stated and not path.is_file():
            raise UserError(f'Options after # are for a file, and {path} is none.')
        if (path / 'config.json').is_file() and not newest_checkpoint(path):
            return reading.read_folder(path, source)
        if (
            not stated
            and path.name in reading.WEIGHT_FILES
            and path.with_name('config.json').is_file()
        ):
            return reading.read_folder(path.parent, source)
        contents = safe_load(path := find_checkpoint(path))
        if isinstance(contents, dict) and contents.get('format') == FORMAT:
            if stated:
                raise UserError(f'{path} describes itself. Leave the # options out.')
            if not is_intact(path):
                raise UserError(f'{path} is damaged: its checksums do not match.')
            encoder = restore_encoder(read_checkpoint(path), branch, path)
            if encoder.collapse:
                print_notes(
                    f'Warning: {path} is of a run that had collapsed: '
                    f'{"; ".join(encoder.collapse)}. It tells few images apart.'
                )
            return encoder
        return reading.read_file(contents, path, branch, stated)


def untrained(
    config: dict[str, Any],
    preprocessing: Preprocess,
    seed: int,
    source: str,
    imports: Sequence[str] = (),
) -> Encoder:
    """Return the weights that a run with this backbone and seed starts from."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        backbone = build_backbone(config)
    return Encoder(backbone, config, preprocessing, source, 'untrained', imports)


def find_checkpoint(path: Path) -> Path:
    """Return `path` if it is a file, or else its run's last checkpoint."""
    if path.is_file():
        return path
    if newest := newest_checkpoint(path):
        return newest
    fault = 'holds no checkpoint' if path.is_dir() else 'does not exist'
    raise UserError(
        f'{path} {fault}. Pass a work dir, a checkpoint, timm:NAME, hf:NAME or '
        'random:CONFIG.'
    )
