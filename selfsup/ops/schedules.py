"""Schedules of hyperparameters, as pure functions of training progress."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from selfsup.errors import (
    check_choice,
    check_count,
    check_positive,
    check_range,
    construct,
)

# Warm-up and the teacher's EMA horizon are capped at this fraction of a run.
MAX_FRACTION_OF_RUN = 0.1

# Each curve falls from 1 to 0 as the completed fraction `done` goes from 0 to 1.
_DECAY_CURVES = {
    'cosine': lambda done: (1 + math.cos(math.pi * done)) / 2,
    'linear': lambda done: 1 - done,
}


@dataclass(frozen=True)
class RunLength:
    """The length of a run, from a config's `train_cfg`.

    Attributes:
        max_epochs: The number of epochs. It may be fractional.
        max_iters: The number of global batches. If set, `max_epochs` is ignored.
    """

    max_epochs: float | None = None
    max_iters: int | None = None

    def __post_init__(self) -> None:
        if self.max_iters is None:
            check_positive('max_epochs', self.max_epochs)
        else:
            check_count('max_iters', self.max_iters)

    def in_epochs(self, steps_per_epoch: int) -> float:
        """Return the length in epochs."""
        if self.max_iters:
            return self.max_iters / steps_per_epoch
        assert self.max_epochs is not None
        return self.max_epochs


@dataclass(frozen=True)
class Progress:
    """Training progress, counted in optimizer steps and not in loaded batches.

    Attributes:
        updates: The optimizer steps done so far.
        total: The optimizer steps in the full run.
        per_epoch: The optimizer steps in one epoch.
    """

    updates: int
    total: int
    per_epoch: float

    def initial_steps(self, epochs: float, limit: float = MAX_FRACTION_OF_RUN) -> int:
        """Return the optimizer steps in an initial phase, such as warm-up.

        The phase lasts `epochs`, but at most the fraction `limit` of the run.
        """
        return min(round(epochs * self.per_epoch), int(self.total * limit))


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to `start`, then a curve from `start` to `end`.

    Attributes:
        start: The value at the end of warm-up.
        end: The final value. None keeps the value at `start`.
        curve: 'cosine' or 'linear'.
        warmup_epochs: The length of warm-up in epochs.
        warmup_share: The length of warm-up as a fraction of the run. It is added to
            `warmup_epochs`.
        warmup_limit: The largest fraction of the run that warm-up may take.
        warmup_start: The value at the beginning of warm-up.
        stretch: The curve reaches `end` after this multiple of the run's length.
        by_epoch: After warm-up, follow the curve once per epoch and not every step.
        drops: Fractions of the run at which the value is multiplied by 0.1.
    """

    start: float = 1.0
    end: float | None = None
    curve: str = 'cosine'
    warmup_epochs: float = 0.0
    warmup_share: float = 0.0
    warmup_limit: float = MAX_FRACTION_OF_RUN
    warmup_start: float = 0.0
    stretch: float = 1.0
    by_epoch: bool = False
    drops: Sequence[float] = ()

    def __post_init__(self) -> None:
        check_choice('curve', self.curve, _DECAY_CURVES)
        check_range('warmup_limit', self.warmup_limit, 0, 0.99)
        check_range('stretch', self.stretch, 1, math.inf)
        for name in ('start', 'warmup_epochs', 'warmup_share', 'warmup_start'):
            check_range(name, getattr(self, name), 0, math.inf)
        for fraction in self.drops:
            check_range('drops', fraction, 0, 1)
        check_range('end', self.final, 0, math.inf)

    @property
    def final(self) -> float:
        """The value at the end of the curve: `end`, or `start` if that is None."""
        return self.start if self.end is None else self.end

    def warmup(self, progress: Progress) -> float:
        """Return the requested length of warm-up in epochs, before the cap."""
        epochs = progress.total / progress.per_epoch
        return self.warmup_epochs + self.warmup_share * epochs

    def warmup_steps(self, progress: Progress) -> int:
        """Return the length of warm-up in optimizer steps, after the cap."""
        return progress.initial_steps(self.warmup(progress), self.warmup_limit)

    def __call__(self, progress: Progress) -> float:
        """Return the value for the next optimizer step, after `progress.updates`."""
        step: float = progress.updates
        warmup = self.warmup_steps(progress)
        if step < warmup:
            return self.warmup_start + (self.start - self.warmup_start) * step / warmup
        if self.by_epoch:
            step = max(warmup, step // progress.per_epoch * progress.per_epoch)
        done = (step - warmup) / (progress.total * self.stretch - warmup)
        value = self.final + (self.start - self.final) * _DECAY_CURVES[self.curve](done)
        num_drops = sum(
            step >= round(fraction * progress.total) for fraction in self.drops
        )
        return value * 0.1**num_drops


ScheduleLike = float | Mapping[str, Any]


def as_schedule(name: str, value: ScheduleLike) -> Schedule:
    """Build a `Schedule` from a config: a number for a constant, or a dict of fields.

    `name` is the config key, for error messages.
    """
    fields = value if isinstance(value, Mapping) else {'start': value}
    return construct(Schedule, fields, name)
