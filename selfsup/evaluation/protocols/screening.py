"""Remove unreadable images, duplicates and train/test overlap before evaluation."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np

from selfsup.datasets.labels import missing_classes
from selfsup.datasets.screening import Screened, check_few_copies
from selfsup.datasets.sources.skip_unreadable import check_listing
from selfsup.distributed.console import print_notes
from selfsup.errors import UserError
from selfsup.evaluation.protocols.base import Protocol, Task

_ADVICE = (
    'Remove them from --data or --val-data, or use knn with the same folder for both.'
)


def screen_task(protocol: Protocol, task: Task) -> tuple[Task, Screened, Screened]:
    """Return the task with screened image sets, then the training and test sets.

    Call it on all ranks.
    """
    if task.same_images and protocol.needs_labels and not protocol.leaves_one_out:
        raise UserError(
            '--data and --val-data hold the same images, so the score would only '
            f'measure memorisation. {_ADVICE}'
        )
    for images in [task.train] if task.same_images else [task.train, task.test]:
        print_notes(*check_listing(images, protocol.max_unreadable))
    needed = partial(protocol.images_needed, task)
    train = protocol.screened(task.train, task.encoder, needed)
    print_notes(*train.remarks())
    if task.same_images and task.train.path(0) != task.test.path(0):
        # Two folders may have equal file names but different images: compare pixels.
        ids = protocol.screened(task.test, task.encoder, needed).ids
        task = replace(task, same_images=np.array_equal(ids, train.ids))
    if task.same_images:
        test = copy.copy(train)
        test.labels = task.test.labels[train.indices]  # may differ from train.labels
    else:
        test = protocol.screened(task.test, task.encoder).drop_copies_of(train)
        check_few_copies(test, _ADVICE)
        print_notes(*test.remarks())
    if not test:
        raise UserError('None of the images to score is usable. Check --val-data.')
    if protocol.needs_labels and (missing := missing_classes(test, train)):
        raise UserError(
            f'Class {missing[0]!r} has no usable training image. Add some to --data.'
        )
    tuning = task.tuning
    if tuning is not None:
        tuning = np.setdiff1d(train.places[tuning], [-1])
    return replace(task, train=train, test=test, tuning=tuning), train, test
