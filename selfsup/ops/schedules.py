"""Every schedule, as a pure function of a run's progress."""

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

# Warm-up and a teacher's horizon take at most this share of a run.
MAX_FRACTION_OF_RUN = 0.1

_REMAINING = {
    'cosine': lambda done: (1 + math.cos(math.pi * done)) / 2,
    'linear': lambda done: 1 - done,
}


@dataclass(frozen=True)
class RunLength:
    """A config's `train_cfg`.

    Attributes:
        max_epochs: Passes over the data. A fraction is allowed.
        max_iters: Global batches. If it is set, `max_epochs` is ignored.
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
    """Where a run stands. `updates` counts optimizer steps made, not batches drawn."""

    updates: int
    total: int
    per_epoch: float

    def opening(self, epochs: float) -> int:
        """Return the updates in an opening phase, capped at a tenth of the run."""
        return min(
            round(epochs * self.per_epoch), int(self.total * MAX_FRACTION_OF_RUN)
        )


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to `start`, then a curve from `start` to `end`.

    Attributes:
        end: None keeps the value at `start`.
        curve: 'cosine' or 'linear'.
        warmup_epochs: Capped at a tenth of the run.
        warmup_share: The same, as a share of the run. The two add up.
        stretch: The curve reaches `end` after this multiple of the run.
        by_epoch: Change the value only between epochs.
        drops: Shares of the run at each of which the value falls to a tenth.
    """

    start: float = 1.0
    end: float | None = None
    curve: str = 'cosine'
    warmup_epochs: float = 0.0
    warmup_share: float = 0.0
    warmup_start: float = 0.0
    stretch: float = 1.0
    by_epoch: bool = False
    drops: Sequence[float] = ()

    def __post_init__(self) -> None:
        check_choice('curve', self.curve, _REMAINING)
        check_range('stretch', self.stretch, 1, math.inf)
        for name in ('start', 'warmup_epochs', 'warmup_share', 'warmup_start'):
            check_range(name, getattr(self, name), 0, math.inf)
        for share in self.drops:
            check_range('drops', share, 0, 1)
        check_range('end', self.final, 0, math.inf)

    @property
    def final(self) -> float:
        return self.start if self.end is None else self.end

    def warmup(self, progress: Progress) -> float:
        """Return the epochs of warm-up that are asked for."""
        epochs = progress.total / progress.per_epoch
        return self.warmup_epochs + self.warmup_share * epochs

    def __call__(self, progress: Progress) -> float:
        """Return the value for the update that follows `progress.updates` others."""
        now: float = progress.updates
        warmup = progress.opening(self.warmup(progress))
        if now < warmup:
            return self.warmup_start + (self.start - self.warmup_start) * now / warmup
        if self.by_epoch:
            now = max(warmup, now // progress.per_epoch * progress.per_epoch)
        done = (now - warmup) / (progress.total * self.stretch - warmup)
        value = self.final + (self.start - self.final) * _REMAINING[self.curve](done)
        dropped = sum(now >= round(share * progress.total) for share in self.drops)
        return value * 0.1**dropped


ScheduleLike = float | Mapping[str, Any]


def as_schedule(name: str, value: ScheduleLike) -> Schedule:
    """Read a config's schedule: a number is a constant, a dict holds the fields."""
    fields = value if isinstance(value, Mapping) else {'start': value}
    return construct(Schedule, fields, name)
