"""Load an `Encoder` from any supported source of weights."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from selfsup.checkpoints.formats import folders, reading, timm
from selfsup.checkpoints.formats.declared import split_options
from selfsup.checkpoints.formats.safe_load import safe_load
from selfsup.checkpoints.formats.selfsup import (
    FORMAT,
    is_intact,
    read_checkpoint,
    restore_encoder,
)
from selfsup.checkpoints.work_dir import (
    MODEL,
    find_checkpoint,
    model_in,
    newest_checkpoint,
)
from selfsup.config import check_backbone, custom_imports, load_config, values_of
from selfsup.distributed.console import print_notes
from selfsup.errors import UserError, construct
from selfsup.models import Backbone, ModuleBackbone
from selfsup.models.backbones import build_backbone
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

# A work dir, a file, `timm:NAME`, `hf:NAME`, `random:CONFIG`, an `Encoder` or a module.
Weights = str | Path | nn.Module


def read_weights(
    weights: Weights,
    branch: str | None = None,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
    backbone: nn.Module | None = None,
) -> Encoder:
    """Load `weights` as an `Encoder`. A module is copied and never modified.

    Args:
        weights: A work dir, a file, a model folder, `timm:NAME`, `hf:NAME`,
            `random:CONFIG`, an `Encoder` or any other module.
        branch: Which network of a run to load. Defaults to the one that the method
            evaluates.
        seed, options: For `random:CONFIG`, the seed and the config overrides.
        backbone: For a selfsup checkpoint, the module to load the weights into.
    """
    if isinstance(weights, nn.Module):
        if branch:
            raise UserError(
                'A module is a single network, so it has no branches. Do not pass '
                'branch.'
            )
        return _encoder_of_module(copy.deepcopy(weights).cpu())
    if not isinstance(weights, str | Path):
        raise UserError(
            'WEIGHTS must be a path, a name such as timm:resnet50.a1_in1k, or an '
            f'nn.Module, not {type(weights).__name__}.'
        )
    source = str(weights)
    scheme, _, name = source.partition(':')
    if branch and name and scheme in ('random', 'timm', 'hf'):
        raise UserError(
            f'{source} is a single network, so it has no branches. Remove --branch.'
        )
    with torch.random.fork_rng(devices=[]):  # Building a model uses the RNG.
        if scheme == 'random' and name:
            cfg = values_of(load_config(name, options))
            check_backbone(cfg)
            seed = cfg['randomness']['seed'] if seed is None else seed
            preprocessing = construct(Preprocess, cfg['preprocess'], 'preprocess')
            config, imports = cfg['model']['backbone'], custom_imports(cfg)
            return untrained(config, preprocessing, seed, source, imports)
        if scheme == 'timm' and name:
            return timm.read_published(name)
        if scheme == 'hf' and name:
            return folders.read_hub(name)
        path, file_options = split_options(source)
        if path.suffix == '.onnx':
            raise UserError(
                f'{path} is an export, which runs in onnxruntime. Pass the work dir or '
                'the weights that it was made from.'
            )
        path = model_in(path) or path
        if path.is_dir() and not newest_checkpoint(path):
            if (path / 'config.json').is_file() and not file_options:
                return folders.read_folder(path, source)
            path = folders.weight_file(path) or next(path.glob(MODEL), path)
        if file_options and not path.is_file():
            raise UserError(
                f'Options after # apply only to a file, and {path} is not a file.'
            )
        if (
            not file_options
            and path.name in folders.WEIGHT_FILES
            and path.with_name('config.json').is_file()
        ):
            return folders.read_folder(path.parent, source)
        contents = safe_load(path := find_checkpoint(path))
        if isinstance(contents, dict) and contents.get('format') == FORMAT:
            if file_options:
                raise UserError(
                    f'{path} is a selfsup checkpoint, which stores its own settings. '
                    'Remove the options after #.'
                )
            if not is_intact(path):
                raise UserError(f'{path} is damaged: its checksums do not match.')
            encoder = restore_encoder(read_checkpoint(path), branch, path, backbone)
            if encoder.collapse:
                print_notes(
                    f'Warning: {path} comes from a run that had collapsed: '
                    f'{"; ".join(encoder.collapse)}. Its features can distinguish only '
                    'a few images.'
                )
            return encoder
        return reading.read_file(contents, path, branch, file_options)


def _encoder_of_module(module: nn.Module) -> Encoder:
    """Wrap a module as an `Encoder`, with the preprocessing that it declares."""
    if isinstance(module, Encoder):
        # The weights may have changed since loading.
        module.run_checkpoint = module.model_file = None
        return module.eval()
    name = type(module).__name__
    with torch.random.fork_rng(devices=[]):
        # timm models describe their input in `pretrained_cfg`.
        if declared := getattr(module, 'pretrained_cfg', None):
            preprocessing = timm.preprocess_of(declared, name)
            shape = len(preprocessing.mean), max(preprocessing.shape)
            backbone: Backbone = ModuleBackbone(module, *shape)
        else:
            backbone = build_backbone(module)
            preprocessing = _default_preprocess(backbone, name)
    return Encoder(backbone, backbone.to_config(), preprocessing, name, 'given')


def _default_preprocess(backbone: Backbone, name: str) -> Preprocess:
    preprocessing, channels = Preprocess(), backbone.in_channels or 3
    if channels != 3:
        preprocessing = Preprocess(mean=[0.5] * channels, std=[0.25] * channels)
    print_notes(
        f'{name} does not declare its input. Unless cfg_options sets preprocess.*, it '
        f'gets {preprocessing.crop} px crops with mean {preprocessing.mean} and std '
        f'{preprocessing.std}.'
    )
    return preprocessing


def untrained(
    config: dict[str, Any],
    preprocessing: Preprocess,
    seed: int,
    source: str,
    imports: Sequence[str] = (),
) -> Encoder:
    """Return the randomly initialised encoder that a run with `seed` starts from.

    Args:
        config: The backbone's config.
        preprocessing, source, imports: See `Encoder`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        backbone = build_backbone(copy.deepcopy(config))
    return Encoder(backbone, config, preprocessing, source, 'untrained', imports)
