"""Giving a protocol usable, distinct images, and none to both learn from and score."""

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

_ADVICE = 'Take them out of --data or --val-data, or give knn one folder twice.'


def screen_task(protocol: Protocol, task: Task) -> tuple[Task, Screened, Screened]:
    """Return the task to run, and its two sets. All ranks call it."""
    if task.one_set and protocol.needs_labels and not protocol.leaves_one_out:
        raise UserError(
            '--data and --val-data hold the same images, so the score would be of what '
            f'was learned by heart. {_ADVICE}'
        )
    for images in [task.train] if task.one_set else [task.train, task.test]:
        print_notes(*check_listing(images, protocol.max_unreadable))
    needed = partial(protocol.images_needed, task)
    train = protocol.screened(task.train, task.encoder, needed)
    print_notes(*train.remarks())
    if task.one_set and task.train.path(0) != task.test.path(0):
        # Sets in two places may have the same names, and only some of the same images.
        ids = protocol.screened(task.test, task.encoder, needed).ids
        task = replace(task, one_set=np.array_equal(ids, train.ids))
    if task.one_set:
        test = copy.copy(train)
        test.labels = task.test.labels[train.indices]  # They may differ from train's.
    else:
        test = protocol.screened(task.test, task.encoder).drop_copies_of(train)
        check_few_copies(test, _ADVICE)
        print_notes(*test.remarks())
    if not test:
        raise UserError('No image to score can be used.')
    if lost := protocol.needs_labels and missing_classes(test, train):
        raise UserError(f'No image of {lost[0]!r} to learn from can be used.')
    tuning = task.tuning
    if tuning is not None:
        tuning = np.setdiff1d(train.places[tuning], [-1])
    return replace(task, train=train, test=test, tuning=tuning), train, test
