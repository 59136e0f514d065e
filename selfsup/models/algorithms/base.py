"""All that the engine knows of a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from selfsup.errors import UserError, check_choice
from selfsup.models.backbones import Backbone, build_backbone
from selfsup.models.branch import Branch
from selfsup.models.layers import Teacher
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
        required_views: The views that `loss` takes exactly one crop of. If there are
            any, other names are refused, except the `optional_views`.
        mask_ratios: For views that lose random patches, the share that they lose.
        norm_groups: Set by a method that itself cuts the global batch into this many
            forward passes for BN. Otherwise the engine synchronises BN over ranks.
        needs_augmentation: Whether it learns from how an image's views differ.
        against_collapse: Sentences on what keeps it from collapsing, for the alarm.
        progress: Where the run stands, for schedules. The engine sets it.
        pending: Where `loss` leaves what `after_update` is to store, since a step may
            have several parts or be skipped. The engine empties it before each step.
    """

    encoder_branch = 'online'
    required_views: tuple[str, ...] = ()
    optional_views: tuple[str, ...] = ()
    mask_ratios: Mapping[str, float] = {}
    norm_groups: int | None = None
    takes_micro_batch = True
    needs_augmentation = True
    frozen = False
    against_collapse = ''

    def __init__(self, backbone: Any, neck: Any, head: Any = None) -> None:
        super().__init__()
        backbone = build_backbone(backbone)
        neck = build_after(backbone, neck or dict(type='NoNeck'))
        self.online = Branch(backbone, neck)
        self.embed_channels = _width(neck)
        if head is not None:
            self.head = build_after(neck, head)
        self.progress = Progress(updates=0, total=1, per_epoch=1)
        self.pending: list[Any] = []

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return scalars: 'loss' is minimised, and all are logged.

        Each is this rank's mean; the engine averages over ranks.
        """

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.loss(batch)

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        """Check the config's views and size any tables, once, before training."""
        for name in views if self.required_views else ():
            check_choice('view', name, self.required_views + self.optional_views)
        for name in self.required_views:
            if name not in views or views[name].crops != 1:
                raise UserError(f'{type(self).__name__} needs one {name!r} view.')

    def describe(self) -> Iterator[str]:
        """Yield lines for the log about what was derived."""
        yield from ()

    def warnings(self, batch_size: int, optimizer: str) -> Iterator[str]:
        """Yield warnings of settings that are known to give poor results."""
        yield from ()

    def before_step(self, index: Tensor) -> None:
        """Get ready for a step, given the whole global batch's indices on the host."""

    def after_update(self, update: Update) -> None:
        """Change any state that moves with the optimizer. A skipped step has none."""

    def untraced_bytes(self, images: int) -> int:
        """Return the device memory that a first step on a few images does not show.

        Parameters, buffers and whatever grows in proportion to the batch are counted
        already. `images` is the size of the batch that `loss` gets.
        """
        return 0

    def freeze_backbone(self) -> None:
        """Keep the backbone as it is, BN's statistics included."""
        self.frozen = True
        self.online.backbone.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> 'Algorithm':
        super().train(mode)
        self.online.backbone.train(mode and not self.frozen)
        return self

    def branches(self) -> list[Branch]:
        return [part for part in self.modules() if isinstance(part, Branch)]

    def compiled_parts(self) -> list[nn.Module]:
        backbones = (branch.backbone for branch in self.branches())
        return [part for backbone in backbones for part in backbone.compiled_parts()]

    def teachers(self) -> dict[str, Teacher]:
        return {n: m for n, m in self.named_modules() if isinstance(m, Teacher)}

    def layers_above(self) -> dict[str, int]:
        """Count the layers above each of the backbone's parameters, for layer decay."""
        counts = self.online.backbone.layers_above()
        return {f'online.backbone.{name}': count for name, count in counts.items()}

    def backbones(self) -> dict[str, Backbone]:
        """Return the backbones that can be exported, by the name of their branch."""
        parts = dict(self.named_children())
        parts |= {name: teacher.branch for name, teacher in self.teachers().items()}
        return {
            n: part.backbone for n, part in parts.items() if isinstance(part, Branch)
        }

    def encoder(self) -> Branch:
        """Return the branch whose backbone is the method's result."""
        backbone = self.backbones()[self.encoder_branch]
        return next(each for each in self.branches() if each.backbone is backbone)


def build_after(previous: Any, cfg: Any) -> Any:
    """Build the part that takes the output of `previous`."""
    return MODELS.build(cfg, default_args=dict(in_channels=_width(previous)))


def _width(part: Any) -> int:
    if not hasattr(part, 'out_channels'):
        raise UserError(f'{type(part).__name__} must set self.out_channels.')
    return part.out_channels


def build_algorithm(cfg: Any) -> Algorithm:
    algorithm = MODELS.build(cfg)
    if not isinstance(algorithm, Algorithm):
        raise UserError(
            f'{type(algorithm).__name__} is not a method. Derive it from '
            'selfsup.models.algorithms.Algorithm.'
        )
    return algorithm
