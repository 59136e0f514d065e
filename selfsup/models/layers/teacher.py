"""A teacher network: the exponential moving average (EMA) of a student."""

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
    """An EMA copy of `student` that computes targets, without gradients or drop path.

    After each optimizer step, its parameters become τ·teacher + (1 − τ)·student. It
    runs in train mode and keeps its own BN statistics.

    Args:
        momentum: τ, as a number or a schedule.
        interval: The number of optimizer steps between EMA updates, or 'epoch'.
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
        """Return the current τ, with its initial value τ₀ capped for short runs.

        The averaging horizon 1/(1 − τ₀) is limited to a tenth of the run. Otherwise a
        short run would end with a teacher that is still partly random. τ₀ = 1 means a
        frozen teacher, and is not capped.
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
        """Call the teacher network, with the same arguments as the student."""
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
    def project(self, features: Tensor, neck: nn.Module | None = None) -> Tensor:
        """Apply the neck, as `Branch.project` does."""
        return self.branch.project(features, neck)

    @torch.no_grad()
    def update(self, progress: Progress) -> None:
        """Apply the EMA update if it is due. Called after each optimizer step."""
        interval = progress.per_epoch if self.interval == 'epoch' else self.interval
        if (progress.updates + 1) % int(interval):
            return
        teacher_params: list[Tensor] = list(self.branch.parameters())
        student_params: list[Tensor] = list(self._student[0].parameters())
        torch._foreach_lerp_(
            teacher_params, student_params, 1 - self.momentum(progress)
        )
