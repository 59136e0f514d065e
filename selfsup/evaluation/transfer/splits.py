"""Divide annotated images into those to train on, to choose on, and to score."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from selfsup.datasets.screening import Screened, check_few_copies, screen
from selfsup.distributed.console import print_notes
from selfsup.evaluation.seeded_split import (
    VAL_FRACTION,
    announce_split,
    choose_held_out,
    copy_groups,
    rarest_classes,
)
from selfsup.evaluation.transfer.data.base import Annotated, AnnotatedSubset, Split
from selfsup.transforms import Preprocess

_MIN_TO_HOLD_OUT = 50  # Fewer training images leave too few to choose on.


@dataclass
class Splits:
    """The image sets of a transfer run.

    Attributes:
        held_out: Training images that choose the best step, and are not in `train`.
        scored: The usable images of `test`, without copies of training images.
        remarks: Notes for the user on how the data was read and divided.
    """

    train: Split
    held_out: Split | None
    test: Split
    scored: Screened
    remarks: list[str]


def divide(
    source: Annotated,
    test: Split | None,
    scores_train: bool,
    preprocess: Preprocess,
    workers: int,
    max_unreadable: float,
    where: Path,
    work_dir: Path | None,
) -> Splits:
    """Make the splits that the data lacks, and screen the images. Call on all ranks.

    Args:
        source: The data's training split.
        test: Its split to score, if it has one.
        scores_train: Whether the user asked to score the training images.
        where: The data folder, for messages.
    """
    remarks = [*source.remarks, *(test.remarks if test else ())]
    for images in filter(None, (source, test)):
        images.expect_channels(len(preprocess.mean))
    screened = screen(source, preprocess.conform, workers, max_unreadable)
    source.pixel_ids = screened.ids
    options, rows = source.options, np.arange(len(source))
    holds_out = options.holdout and len(source) >= _MIN_TO_HOLD_OUT and not scores_train
    if holds_out or test is None:
        strata = rarest_classes([source.classes_in(index) for index in rows.tolist()])
        groups = copy_groups(source, workers)
    train: Split = source
    if test is None:
        chosen = choose_held_out(strata, groups, VAL_FRACTION)
        test = AnnotatedSubset(source, rows[chosen], 'the validation part')
        train = AnnotatedSubset(source, rows := rows[~chosen], source.split)
        remarks.append(announce_split(train, test, where, work_dir))
        screened = Screened(train, screened.ids[rows], {})
    scored = screened
    if not scores_train:
        scored = screen(test, preprocess.conform, workers, max_unreadable)
        scored = scored.drop_copies_of(screened)
        check_few_copies(scored, f'Remove them from {train.split} or {test.split}.')
    held_out = None
    if holds_out:
        fraction = min(options.holdout, options.max_holdout / len(rows))
        chosen = choose_held_out(strata[rows], groups[rows], fraction)
        chosen &= source.pixel_ids[rows] != 0  # Unreadable images have no id.
        if chosen.any():
            held_out = AnnotatedSubset(source, rows[chosen], 'the held-out images')
            train = AnnotatedSubset(source, rows[~chosen], source.split)
    print_notes(*remarks, *scored.remarks())
    return Splits(train, held_out, test, scored, remarks)
