"""The model format: a selfsup checkpoint with a `model` entry of its own version."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from selfsup.checkpoints.formats.selfsup import (
    encoder_entry,
    read_checkpoint,
    write_checkpoint,
)
from selfsup.checkpoints.formats.state_dict import load_strict
from selfsup.checkpoints.formats.trust import check_component_config
from selfsup.config import storable
from selfsup.errors import UserError
from selfsup.fileio import keep_earlier
from selfsup.models import Algorithm, Encoder
from selfsup.prediction.base import Predictor
from selfsup.prediction.classifier import ImageClassifier
from selfsup.prediction.dense import DensePredictor

VERSION = 1


def save_model(model: Predictor, path: Path) -> None:
    """Write a model. Another one that is already at `path` is kept under a new name."""
    entry = dict(
        version=VERSION,
        kind=model.kind,
        classes=model.classes,
        precision=model.precision,
        settings=storable(model.settings()),
    )
    state = {key: value.cpu() for key, value in model.weights().items()}
    if path.exists() and not _has_weights(path, state):
        keep_earlier(path)
    encoder = encoder_entry(model, model.backbone_prefix)
    write_checkpoint(dict(model=entry, encoder=encoder, state_dict=state), path)


def _has_weights(path: Path, state: dict[str, Any]) -> bool:
    try:
        stored = read_checkpoint(path)['state_dict']
    except UserError:
        return False
    return stored.keys() == state.keys() and all(
        torch.equal(stored[k], state[k]) for k in state
    )


def with_head(encoder: Encoder) -> Encoder:
    """Return the model that `encoder` was read from, or `encoder` if it has no head."""
    if (path := encoder.model_file) is None:
        return encoder
    contents = read_checkpoint(path)
    entry, state = contents['model'], contents['state_dict']
    if entry['version'] > VERSION:
        raise UserError(
            f'{path} is a model of version {entry["version"]}, but this selfsup reads '
            f'only versions up to {VERSION}. Upgrade selfsup.'
        )
    settings, parts = entry['settings'], (encoder, entry['classes'], entry['precision'])
    if 'head' in settings:
        head = check_component_config(settings['head'], nn.Module, encoder.imports)
        classifier = ImageClassifier(*parts, **settings | dict(head=head))
        load_strict(classifier, state, path)
        return classifier
    task = check_component_config(settings['task'], Algorithm, encoder.imports)
    dense = DensePredictor(*parts, **settings | dict(task=task))
    load_strict(dense.task, state, path)
    return dense
