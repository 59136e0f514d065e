"""Checking that sets have the labels that scoring needs."""

import copy

import numpy as np

from selfsup.datasets.screening import Screened
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.class_names import normalize_name
from selfsup.errors import UserError


def check_labelled(images: ImageSource, where: object) -> None:
    """Refuse a set without classes, or with a class folder that holds no image."""
    if len(images.classes) < 2:
        mend = images.unlabelled_because or (
            'Put every image in the folder of its class, as in cat/1.jpg, or list it '
            'with its class. Two classes or more must have images.'
        )
        raise UserError(f'{where} has no labels. {mend}')
    if empty := images.empty_classes:
        raise UserError(
            f'{len(empty)} class folder(s) in {where} are empty: '
            f'{", ".join(empty[:5])}. Add images, or remove the folders.'
        )


def present_classes(images: ImageSource) -> list[str]:
    """List the classes that have an image."""
    labels = images.labels
    numbers = np.unique(labels if labels.ndim == 1 else np.nonzero(labels == 1)[1])
    return [normalize_name(images.classes[number]) for number in numbers if number >= 0]


def missing_classes(scored: ImageSource, train: ImageSource) -> list[str]:
    """List the classes of `scored` that `train` has no image of."""
    return sorted(set(present_classes(scored)) - set(present_classes(train)))


def match_classes(
    scored: ImageSource, train: ImageSource, where: object
) -> ImageSource:
    """Return `scored` with the class numbers of `train`, matched by name."""
    if scored.labels.ndim != train.labels.ndim:
        raise UserError('Only one of the two sets has several labels for an image.')
    if missing := missing_classes(scored, train):
        raise UserError(
            f'{where} has no images of {len(missing)} class(es) that are to be scored: '
            f'{", ".join(missing[:5])}. Name the classes alike in both sets.'
        )
    if scored.classes == train.classes:  # ImageNet has two classes named crane.
        return scored
    if len(set(train.classes)) < len(train.classes):
        raise UserError(f'Two classes in {where} have one name, so names cannot match.')
    numbers = {
        normalize_name(name): number for number, name in enumerate(train.classes)
    }
    places = np.array(
        [numbers.get(normalize_name(name), -1) for name in scored.classes]
    )
    result = copy.copy(scored)
    result.classes = train.classes
    if scored.labels.ndim == 1:
        result.labels = places[scored.labels]
    else:
        result.labels = np.full((len(scored), len(train.classes)), -1, np.int8)
        result.labels[:, places[places >= 0]] = scored.labels[:, places >= 0]
    return result


def as_bank_for(train: Screened, scored: Screened) -> Screened | None:
    """Return `train` less its copies of `scored`, if it still has their classes."""
    if not train.classes or train.labels.ndim == 2:
        return None
    rest = train.drop_copies_of(scored)
    return None if missing_classes(scored, rest) else rest
