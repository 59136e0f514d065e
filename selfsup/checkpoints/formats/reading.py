"""Detect the format of a third-party checkpoint, and load its backbone."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from selfsup.checkpoints.formats import openmmlab
from selfsup.checkpoints.formats.checkpoint import Checkpoint
from selfsup.checkpoints.formats.declared import STATISTICS, VIEW_OPTIONS
from selfsup.checkpoints.formats.readers import (
    dino,
    dinov2,
    dinov3,
    exported,
    haiku,
    ibot,
    lightly,
    mae,
    moco,
    msn,
    simsiam,
    solo_learn,
    swav,
    timm_run,
    vicreg,
)
from selfsup.checkpoints.formats.standard import read_standard
from selfsup.errors import UserError
from selfsup.models.encoder import Encoder

# Each reader returns None for another format's file. The first that accepts it is used,
# so formats that describe themselves come before those that are known by their keys.
READERS: tuple[Callable[[Checkpoint], Encoder | None], ...] = (
    timm_run.read,
    haiku.read,
    openmmlab.read,
    exported.read,
    msn.read,
    solo_learn.read,
    dinov3.read,
    dinov2.read,
    ibot.read,
    dino.read,
    lightly.read,
    mae.read,
    moco.read,
    simsiam.read,
    swav.read,
    vicreg.read,
)


def read_file(
    contents: Any, path: Path, branch: str | None, options: Mapping[str, Any]
) -> Encoder:
    """Build the encoder from the contents of a checkpoint file.

    The arguments are the attributes of `Checkpoint`.
    """
    if not isinstance(contents, dict):
        kind = getattr(contents, 'origin', type(contents).__name__)
        raise UserError(
            f'{path} contains no state dict, but an object of type {kind}. A saved '
            'module cannot be loaded without running its code. Save its weights with '
            'torch.save(model.state_dict(), path).'
        )
    encoder = _read_any_format(Checkpoint(path, contents, branch, options))
    view = {key: options[key] for key in VIEW_OPTIONS if key in options}
    view |= STATISTICS.get(options.get('statistics', ''), {})
    encoder.preprocessing = encoder.preprocessing.changed(view)
    return encoder


def _read_any_format(checkpoint: Checkpoint) -> Encoder:
    for read in READERS:
        if (encoder := read(checkpoint)) is not None:
            return encoder
    return read_standard(checkpoint, checkpoint.network, assumed=True)
