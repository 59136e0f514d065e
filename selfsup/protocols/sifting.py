"""Running a protocol on only those images that can be used."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from selfsup.datasets.faults import Faults, scan, tell_left_out
from selfsup.datasets.labelled import missing_classes
from selfsup.datasets.subset import without
from selfsup.datasets.workers import resolve_workers
from selfsup.errors import Unreadable, UserError
from selfsup.protocols.base import Protocol, Result, Task
from selfsup.protocols.training import Training


def run_on_usable(protocol: Protocol, task: Task) -> tuple[Result, list[Faults]]:
    """Return the result, and what was left out of the training and the scored set.

    Splits must be drawn from usable images, so the sets are read through first. That is
    put off until a fault shows, unless it would cost a training run.
    """
    if not isinstance(protocol, Training):
        with suppress(Unreadable):
            return protocol.run(task), [{}, {}]
    how = (
        protocol.test_view(task.encoder).conform,
        resolve_workers(protocol.num_workers),
    )
    of_train = of_test = scan(task.train, *how)
    tell_left_out(of_train)
    train = test = without(task.train, of_train)
    if task.test is not task.train:
        tell_left_out(of_test := scan(task.test, *how))
        test = without(task.test, of_test)
    if not test or (protocol.needs_labels and missing_classes(test, train)):
        lost = (
            f'of {missing_classes(test, train)[0]!r} to learn from'
            if test
            else 'to score'
        )
        raise UserError(f'No image {lost} can be used.')
    tuning = task.tuning
    if tuning is not None:
        tuning = np.setdiff1d(tuning, list(of_train))
        tuning -= np.searchsorted(list(of_train), tuning)
    usable = replace(task, train=train, test=test, tuning=tuning)
    return protocol.run(usable), [of_train, of_test]
