"""Check and align the labels of datasets for evaluation."""

import copy

import numpy as np

from selfsup.datasets.screening import Screened
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.class_names import normalize_name
from selfsup.errors import UserError


def check_labelled(images: ImageSource, where: object) -> None:
    """Raise `UserError` if a dataset has no classes or has an empty class folder.

    `where` names the dataset in the message.
    """
    if len(images.classes) < 2:
        advice = images.unlabelled_because or (
            'Put every image in the folder of its class, as in cat/1.jpg, or list it '
            'with its class. At least two classes must have images.'
        )
        if images.skipped_files.get('.xml'):
            advice += ' If its .xml files hold boxes, use `selfsup transfer`.'
        raise UserError(f'{where} has no labels. {advice}')
    if empty := images.empty_classes:
        raise UserError(
            f'{len(empty)} class folder(s) in {where} are empty: '
            f'{", ".join(empty[:5])}. Add images, or remove the folders.'
        )


def present_classes(images: ImageSource) -> list[str]:
    """Return the names of the classes that have at least one image."""
    labels = images.labels
    indices = np.unique(labels if labels.ndim == 1 else np.nonzero(labels == 1)[1])
    return [normalize_name(images.classes[index]) for index in indices if index >= 0]


def missing_classes(scored: ImageSource, train: ImageSource) -> list[str]:
    """Return the classes that have images in `scored` but not in `train`."""
    return sorted(set(present_classes(scored)) - set(present_classes(train)))


def match_classes(
    scored: ImageSource, train: ImageSource, where: object
) -> ImageSource:
    """Return `scored` relabelled with the class indices of `train`, matched by name.

    `where` names the training set in error messages.
    """
    if scored.labels.ndim > train.labels.ndim:
        raise UserError(
            f'The images to score have several labels each, but those of {where} have '
            'one. Write both lists in the same form.'
        )
    if scored.labels.ndim < train.labels.ndim:  # Each happens to have a single tag.
        scored = copy.copy(scored)
        scored.labels = scored.label_matrix()
    if missing := missing_classes(scored, train):
        raise UserError(
            f'{where} has no images of {len(missing)} class(es) that are to be scored: '
            f'{", ".join(missing[:5])}. Use the same class names in both datasets.'
        )
    if scored.classes == train.classes:  # ImageNet has two classes named crane.
        return scored
    if len(set(train.classes)) < len(train.classes):
        raise UserError(
            f'Two classes in {where} have the same name, so classes cannot be matched '
            'by name.'
        )
    indices = {normalize_name(name): index for index, name in enumerate(train.classes)}
    index_map = np.array(
        [indices.get(normalize_name(name), -1) for name in scored.classes]
    )
    result = copy.copy(scored)
    result.classes = train.classes
    if scored.labels.ndim == 1:
        result.labels = index_map[scored.labels]
    else:
        result.labels = np.full((len(scored), len(train.classes)), -1, np.int8)
        result.labels[:, index_map[index_map >= 0]] = scored.labels[:, index_map >= 0]
    return result


def knn_bank_for(train: Screened, scored: Screened) -> Screened | None:
    """Return `train` without the images of `scored`, for use as a kNN bank.

    Return None if `train` is unlabelled or multi-label, or if the remaining images do
    not cover every class of `scored`.
    """
    if not train.classes or train.labels.ndim == 2:
        return None
    rest = train.drop_copies_of(scored)
    return None if missing_classes(scored, rest) else rest
