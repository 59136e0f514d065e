"""A network that follows another as its exponential moving average."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.errors import check_count, check_range
from selfsup.models.layers.drop_path import DropPath
from selfsup.ops.schedules import (
    MAX_FRACTION_OF_RUN,
    Progress,
    ScheduleLike,
    as_schedule,
)
from selfsup.structures import Features


class Teacher(nn.Module):
    """A copy of `student` that gives targets, with no gradient and no drop path.

    After each optimizer step its parameters become τ·own + (1 − τ)·student's. It runs
    in train mode and keeps BN statistics of its own.

    Args:
        momentum: τ, as a number or a schedule.
        interval: Move only after every so many updates, or after each 'epoch'.
    """

    def __init__(
        self, student: nn.Module, momentum: ScheduleLike, interval: int | str = 1
    ) -> None:
        super().__init__()
        if interval != 'epoch':
            check_count("interval, unless it is 'epoch',", interval)
        self.interval = interval
        self.schedule = as_schedule('momentum', momentum)
        check_range('momentum', self.schedule.start, 0, 1)
        check_range('momentum', self.schedule.final, 0, 1)
        self.branch: Any = copy.deepcopy(student).requires_grad_(False)
        for layer in self.branch.modules():
            if isinstance(layer, DropPath):
                layer.rate, layer.scale = 0.0, None
        self._student = (student,)  # In a tuple, so that it is not a submodule.

    def momentum(self, progress: Progress) -> float:
        """Return τ, its horizon 1/(1 − τ₀) capped at a tenth of the run.

        A short run would otherwise end with a half-random teacher. τ₀ = 1 asks for a
        frozen teacher, and gets it.
        """
        schedule = self.schedule
        cap = max(0.0, 1 - 1 / (MAX_FRACTION_OF_RUN * progress.total))
        if cap < schedule.start < 1:
            constant = schedule.final == schedule.start
            schedule = replace(
                schedule, start=cap, end=None if constant else schedule.end
            )
        return schedule(progress)

    @torch.no_grad()
    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Call the copy with the arguments that the student takes."""
        return self.branch(*inputs, **options)

    @torch.no_grad()
    def each(self, *inputs: Any, **options: Any) -> list[Tensor]:
        """Return the targets of several views, as `Branch.each` does."""
        return self.branch.each(*inputs, **options)

    @torch.no_grad()
    def extract(self, *inputs: Any, **options: Any) -> Features:
        """Return the backbone's outputs, as `Branch.extract` does."""
        return self.branch.extract(*inputs, **options)

    @torch.no_grad()
    def project(self, features: Tensor) -> Tensor:
        """Apply the neck, as `Branch.project` does."""
        return self.branch.project(features)

    @torch.no_grad()
    def update(self, progress: Progress) -> None:
        interval = progress.per_epoch if self.interval == 'epoch' else self.interval
        if (progress.updates + 1) % int(interval):
            return
        own: list[Tensor] = list(self.branch.parameters())
        students: list[Tensor] = list(self._student[0].parameters())
        torch._foreach_lerp_(own, students, 1 - self.momentum(progress))
