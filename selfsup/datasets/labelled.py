"""Checking that sets have the labels that scoring needs."""

import copy
import unicodedata
from pathlib import Path

import numpy as np

from selfsup.datasets.base import ImageSource
from selfsup.errors import UserError


def check_labelled(images: ImageSource, where: object) -> None:
    """Refuse a set without classes, or with a class folder that holds no image."""
    if not images.classes:
        raise UserError(
            f'{where} has no labels. Put every image in the folder of its class, as in '
            f'{Path(str(where), "cat", "1.jpg")}, with two classes or more that are '
            'not empty.'
        )
    if empty := images.empty_classes:
        raise UserError(
            f'{len(empty)} class folder(s) in {where} are empty: '
            f'{", ".join(empty[:5])}. Add images, or remove the folders.'
        )


def _shown(images: ImageSource) -> list[str]:
    """List the classes that have an image. macOS spells accents in another form."""
    labels = images.labels
    numbers = np.unique(labels if labels.ndim == 1 else np.nonzero(labels == 1)[1])
    return [_spelled(images.classes[number]) for number in numbers if number >= 0]


def _spelled(name: str) -> str:
    return unicodedata.normalize('NFC', name)


def missing_classes(scored: ImageSource, train: ImageSource) -> list[str]:
    """List the classes of `scored` that `train` has no image of."""
    return sorted(set(_shown(scored)) - set(_shown(train)))


def renumbered(scored: ImageSource, train: ImageSource, where: object) -> ImageSource:
    """Return `scored` with the class numbers of `train`, matched by name."""
    if scored.labels.ndim != train.labels.ndim:
        raise UserError('Only one of the two sets has several labels for an image.')
    if missing := missing_classes(scored, train):
        raise UserError(
            f'{where} has no images of {len(missing)} class(es) that are to be scored: '
            f'{", ".join(missing[:5])}. Name the classes alike in both sets.'
        )
    numbers = {_spelled(name): number for number, name in enumerate(train.classes)}
    places = np.array([numbers.get(_spelled(name), -1) for name in scored.classes])
    result = copy.copy(scored)
    result.classes = train.classes
    if scored.labels.ndim == 1:
        result.labels = places[scored.labels]
    else:
        result.labels = np.full((len(scored), len(train.classes)), -1, np.int8)
        result.labels[:, places[places >= 0]] = scored.labels[:, places >= 0]
    return result
