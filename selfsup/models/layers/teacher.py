"""A network that follows another as its exponential moving average."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from selfsup.errors import check_range
from selfsup.models.layers.branch import Branch
from selfsup.ops.schedules import MAX_SHARE_OF_RUN, Progress, ScheduleLike, as_schedule
from selfsup.structures import View


class Teacher(nn.Module):
    """A copy of `student` that gives targets, with no gradient and no drop path.

    After each optimizer step its parameters become τ·own + (1 − τ)·student's. It runs
    in train mode and keeps BN statistics of its own.

    Args:
        momentum: τ, as a number or a schedule.
    """

    def __init__(self, student: Branch, momentum: ScheduleLike) -> None:
        super().__init__()
        self.schedule = as_schedule('momentum', momentum)
        check_range('momentum', self.schedule.start, 0, 1)
        check_range('momentum', self.schedule.final, 0, 1)
        self.branch = copy.deepcopy(student).requires_grad_(False)
        self.branch.drop_paths = []
        self._student = (student,)  # In a tuple, so that it is not a submodule.

    def momentum(self, progress: Progress) -> float:
        """Return τ, its horizon 1/(1 − τ₀) capped at a tenth of the run.

        A short run would otherwise end with a half-random teacher. τ₀ = 1 asks for a
        frozen teacher, and gets it.
        """
        schedule = self.schedule
        cap = max(0.0, 1 - 1 / (MAX_SHARE_OF_RUN * progress.total))
        if cap < schedule.start < 1:
            constant = schedule.final == schedule.start
            schedule = replace(
                schedule, start=cap, end=None if constant else schedule.end
            )
        return schedule(progress)

    @torch.no_grad()
    def forward(self, view: View) -> Tensor:
        return self.branch(view)

    @torch.no_grad()
    def update(self, progress: Progress) -> None:
        own: list[Tensor] = list(self.branch.parameters())
        students: list[Tensor] = list(self._student[0].parameters())
        torch._foreach_lerp_(own, students, 1 - self.momentum(progress))
