"""The selfsup checkpoint format: tensors and plain data, with a version number."""

import copy
import pickle
import re
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from selfsup.checkpoints.formats.state_dict import load_strict, strip_prefix
from selfsup.checkpoints.formats.trust import check_backbone_config
from selfsup.config import storable
from selfsup.errors import Diverged, UserError, check_choice, construct
from selfsup.fileio import atomic_path
from selfsup.models.backbones import Backbone, build_backbone
from selfsup.models.encoder import Encoder
from selfsup.transforms import Preprocess

FORMAT = 'selfsup'
VERSION = 1
EMA_PREFIX = '_ema.'  # the key prefix of the EMA weights in a `state_dict`
TRAINED_PREFIX = '_trained.'  # that of the backbone before `BlendHook` changed it
_TASK_IN_INIT = re.compile(r'weights (?P<weights>\w+), for images (?P<images>\w+)')


def _on_cpu(value: Any) -> Any:
    """Move all tensors to the CPU, so that a machine with no GPU can open the file."""
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if isinstance(value, dict):
        moved = copy.copy(value)  # This keeps a state dict's `_metadata`.
        for key, item in value.items():
            moved[key] = _on_cpu(item)
        return moved
    return type(value)(map(_on_cpu, value)) if type(value) in (list, tuple) else value


def write_checkpoint(contents: dict[str, Any], path: Path) -> None:
    """Write a checkpoint atomically.

    Nothing is written if a tensor is not finite, or if the file could not be loaded
    with `weights_only=True`.
    """
    contents = _on_cpu(contents)
    tensors = (x for x in tree_leaves(contents) if isinstance(x, torch.Tensor))
    if not all(x.isfinite().all() for x in tensors if x.is_floating_point()):
        raise Diverged(
            f'Some weights are not finite, so {path} was not written. Lower the '
            'learning rate.'
        )
    with atomic_path(path) as temporary:
        torch.save({'format': FORMAT, 'version': VERSION, **contents}, temporary)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(temporary):
            raise UserError(
                f'A component put {", ".join(unsafe)} into the checkpoint. Save only '
                'tensors, numbers, text, lists and dicts.'
            )


def is_intact(path: Path) -> bool:
    """Read the entire file, and return whether its zip checksums match."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (
        zipfile.BadZipFile,
        EOFError,
        NotImplementedError,
        RuntimeError,
        ValueError,
    ):
        return False


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint without running any code from it.

    The file is memory-mapped, so only the tensors that are used are read.
    """
    try:
        contents = torch.load(path, 'cpu', weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f'{path} contains more than tensors and plain data, so it is not a selfsup '
            'checkpoint and was not loaded.'
        ) from error
    except (EOFError, OSError, RuntimeError, ValueError) as error:
        if isinstance(error, PermissionError):
            raise
        raise UserError(f'{path} is truncated, damaged or not a checkpoint.') from error
    if not isinstance(contents, dict) or contents.get('format') != FORMAT:
        raise UserError(f'{path} is not a selfsup checkpoint.')
    if contents['version'] > VERSION:
        raise UserError(
            f'{path} has format version {contents["version"]}, but this selfsup reads '
            f'only versions up to {VERSION}. Upgrade selfsup.'
        )
    return _migrate_task(contents)


def _migrate_task(contents: dict[str, Any]) -> dict[str, Any]:
    """Migrate an `eval` or `transfer` checkpoint that has its `task` in its config."""
    config = contents.get('config', {})
    if match := _TASK_IN_INIT.fullmatch(str(config.get('init'))):
        del config['init']
        contents['task'] = dict(match.groupdict(), labels=config.pop('labels', None))
    return contents


def load_run_weights(
    model: nn.Module, checkpoint: dict[str, Any], source: Path, averaged: bool = False
) -> None:
    """Strictly load all weights of a run's algorithm into `model`.

    Args:
        source: The checkpoint's path, for error messages.
        averaged: Load the weights of the run's `EMAHook`, if it had one.
    """
    state = copy.copy(checkpoint['state_dict'])  # This keeps its `_metadata`.
    averages = strip_prefix(state, EMA_PREFIX)
    for name in [n for n in state if n.startswith((EMA_PREFIX, TRAINED_PREFIX))]:
        del state[name]
    state.update(averages if averaged else {})
    load_strict(model, state, source)


def describe_branches(
    model: nn.Module, backbones: dict[str, Backbone]
) -> dict[str, str]:
    """Return the state dict prefix of each of `model`'s named backbones."""
    paths = {module: path for path, module in model.named_modules()}
    return {name: f'{paths[backbone]}.' for name, backbone in backbones.items()}


def restore_encoder(
    checkpoint: dict[str, Any],
    branch: str | None,
    source: Path,
    module: nn.Module | None = None,
) -> Encoder:
    """Build the backbone of one branch of a checkpoint, and load its weights.

    Args:
        branch: Defaults to the branch that the method evaluates.
        source: The checkpoint's path.
        module: A backbone to load into, instead of building one from the stored config.
    """
    stored = checkpoint['encoder']
    branch = branch or stored['default_branch']
    check_choice('branch', branch, stored['branches'])
    if module is None:
        config = check_backbone_config(stored['backbone'], stored['imports'])
        backbone = build_backbone(config)
    else:
        backbone = build_backbone(module)
        config = backbone.to_config()
    prefix = stored['branches'][branch]
    load_strict(backbone, strip_prefix(checkpoint['state_dict'], prefix), source)
    preprocessing = construct(Preprocess, stored['preprocess'], 'preprocess')
    provenance = (str(source), branch, stored['imports'], checkpoint.get('picked_on'))
    encoder = Encoder(backbone, config, preprocessing, *provenance)
    encoder.run_checkpoint = source if 'optimizer' in checkpoint else None
    encoder.model_file = source if 'model' in checkpoint else None
    encoder.collapse = checkpoint.get('collapse', ())
    loader = checkpoint.get('config', {}).get('train_dataloader', {})
    encoder.trained_on = paths_of(loader.get('dataset', {}))
    return encoder


def paths_of(dataset: Any) -> list[str]:
    """Return the path of each source in a stored dataset config."""
    if isinstance(dataset, dict):
        return paths_of(dataset.get('datasets') or dataset.get('root'))
    if isinstance(dataset, list | tuple):
        return [path for each in dataset for path in paths_of(each)]
    return [dataset] if isinstance(dataset, str) else []


def encoder_entry(encoder: Encoder, prefix: str) -> dict[str, Any]:
    """Return a checkpoint's `encoder` entry, for backbone keys that have `prefix`."""
    return dict(
        backbone=storable(encoder.config),
        branches={encoder.branch: prefix},
        default_branch=encoder.branch,
        preprocess=asdict(encoder.preprocessing),
        imports=list(encoder.imports),
    )


def write_encoder(encoder: Encoder, path: Path) -> None:
    """Write a checkpoint that contains only the backbone and its preprocessing."""
    state = {key: value.cpu() for key, value in encoder.backbone.state_dict().items()}
    contents: dict[str, Any] = dict(
        encoder=encoder_entry(encoder, ''),
        state_dict=state,
        picked_on=encoder.picked_on,
    )
    if encoder.collapse:
        contents['collapse'] = list(encoder.collapse)
    write_checkpoint(contents, path)
