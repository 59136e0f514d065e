"""All that the engine knows of a method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from selfsup.errors import UserError
from selfsup.models.backbones import Backbone, build_backbone
from selfsup.models.layers import Branch, Teacher
from selfsup.ops.schedules import Progress
from selfsup.registry import MODELS
from selfsup.structures import Batch, ViewShape


@dataclass(frozen=True)
class Update:
    """An optimizer step that has just been made, with the values that it used."""

    progress: Progress
    lr: float
    loss_scale: float


class Algorithm(nn.Module, ABC):
    """A method: the networks to train, and their loss.

    Parts are given as modules or config dicts; a neck or head gets the width of the
    part before it as `in_channels`. The engine moves each `Teacher` after each
    optimizer step, and saves the state dict.

    Attributes:
        encoder_branch: The attribute whose backbone is the method's result.
        progress: Where the run stands, for schedules. The engine sets it.
    """

    encoder_branch = 'online'

    def __init__(self, backbone: Any, neck: Any, head: Any = None) -> None:
        super().__init__()
        backbone = build_backbone(backbone)
        neck = build_after(backbone, neck)
        self.online = Branch(backbone, neck)
        if head is not None:
            self.head = build_after(neck, head)
        self.progress = Progress(updates=0, total=1, per_epoch=1)

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return scalars: 'loss' is minimised, and all are logged.

        Each is this rank's mean; the engine averages over ranks.
        """

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.loss(batch)

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        """Check the config's views and size any tables, once, before training."""

    def before_step(self, index: Tensor) -> None:
        """Get ready for a step, given the indices of this rank's images."""

    def after_update(self, update: Update) -> None:
        """Change any state that moves with the optimizer. A skipped step has none."""

    def teachers(self) -> dict[str, Teacher]:
        return {n: m for n, m in self.named_modules() if isinstance(m, Teacher)}

    def backbones(self) -> dict[str, Backbone]:
        """Return the backbones that can be exported, by the name of their branch."""
        branches = {n: m for n, m in self.named_children() if isinstance(m, Branch)}
        branches |= {name: teacher.branch for name, teacher in self.teachers().items()}
        return {name: branch.backbone for name, branch in branches.items()}


def build_after(previous: Any, cfg: Any) -> Any:
    """Build the part that takes the output of `previous`."""
    if not hasattr(previous, 'out_channels'):
        raise UserError(f'{type(previous).__name__} must set self.out_channels.')
    return MODELS.build(cfg, default_args=dict(in_channels=previous.out_channels))


def build_algorithm(cfg: Any) -> Algorithm:
    algorithm = MODELS.build(cfg)
    if not isinstance(algorithm, Algorithm):
        raise UserError(
            f'{type(algorithm).__name__} is not a method. Derive it from '
            'selfsup.models.algorithms.Algorithm.'
        )
    return algorithm
