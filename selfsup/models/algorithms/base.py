"""The base class of methods, which is all that the engine knows of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.errors import UserError, check_choice, check_flag, check_instance
from selfsup.models.backbones import Backbone, build_backbone
from selfsup.models.branch import Branch, Watched
from selfsup.models.layers import Teacher
from selfsup.ops.schedules import Progress
from selfsup.registry import MODELS
from selfsup.structures import Batch, View, ViewShape
from selfsup.transforms import MaskGenerator, Preprocess


@dataclass(frozen=True)
class Update:
    """An optimizer step that has just been made, with the values that it used."""

    progress: Progress
    lr: float
    loss_scale: float


class Algorithm(nn.Module, ABC):
    """A method: the networks to train, and their loss.

    The engine updates each `Teacher` after each optimizer step, and saves the state
    dict. Each argument is a config dict or a built module. A config gets the width of
    the part before it as `in_channels`.

    Args:
        backbone: Becomes `self.online.backbone`.
        neck: Becomes `self.online.neck`. None passes the pooled feature on.
        head: Becomes `self.head`, if it is given.

    Attributes:
        encoder_branch: The attribute whose backbone is the method's result.
        init_branches: The attributes whose backbones `--init` fills. By default every
            `Branch` and `Teacher` that is not frozen.
        required_views: The views that `loss` needs, with one crop each. If there are
            any, other names are refused, except the `optional_views`.
        mask_generators: The generators of the views that are masked, by view name. The
            engine shows their masks in `views.jpg`.
        norm_groups: Set by a method that itself splits the global batch into this many
            forward passes for BN. Otherwise the engine synchronises BN over the ranks.
        takes_micro_batch: Whether its backbone may run in chunks.
        needs_augmentation: Whether it learns from the differences between views.
        against_collapse: Advice that the collapse alarm prints, as full sentences.
        embed_channels: The width of the neck's output.
        progress: How far the run is, for schedules. The engine sets it.
        pending: Where `loss` leaves values for `after_update`, because a step may have
            several parts or be skipped. It is emptied before each step.
    """

    encoder_branch = 'online'
    init_branches: tuple[str, ...] | None = None
    required_views: tuple[str, ...] = ()
    optional_views: tuple[str, ...] = ()
    mask_generators: Mapping[str, MaskGenerator] = {}
    norm_groups: int | None = None
    takes_micro_batch = True
    needs_augmentation = True
    frozen = False
    against_collapse = ''

    def __init__(self, backbone: Any, neck: Any = None, head: Any = None) -> None:
        super().__init__()
        backbone = build_backbone(backbone)
        neck = dict(type='NoNeck') if neck in (None, {}) else neck
        self.online = Branch(backbone, build_after(backbone, neck))
        self.embed_channels = _output_width(self.online.neck)
        if head is not None:
            self.head = build_after(self.online.neck, head)
        self.progress = Progress(updates=0, total=1, per_epoch=1)
        self.pending: list[Any] = []
        self._named_watched: list[Watched] = []
        self._default_watched: list[Watched] = []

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

    def prepare_networks(
        self, preprocess: Preprocess, views: Mapping[str, ViewShape], norm_eval: bool
    ) -> None:
        """Tell the networks about their inputs. The engine calls it before `prepare`.

        Args:
            norm_eval: Whether the backbones' BN layers keep their statistics.
        """
        check_flag('norm_eval', norm_eval)
        for backbone in self.backbones().values() if norm_eval else ():
            backbone.norm_eval = True
            backbone.train(backbone.training)
        for branch in self.branches():
            branch.expect_inputs(preprocess)
        backbone = self.online.backbone
        backbone.check_channels(len(preprocess.mean))
        # The test view too, or the run would end in an encoder that cannot embed.
        backbone.check_size(preprocess.crop, preprocess.crop)
        backbone.prepare({view[1:] for view in views.values()})

    def describe(self) -> Iterator[str]:
        """Yield lines for the log about what was derived."""
        yield from ()

    def warnings(self, batch_size: int, optimizer: str) -> Iterator[str]:
        """Yield warnings of settings that are known to give poor results."""
        yield from ()

    def watch(self, view: View, features: Tensor, embeddings: Tensor) -> None:
        """Name, in `loss`, what the monitors see of this step.

        By default they see the pooled feature and the embedding of the encoder branch.

        Args:
            view: The view that the rows belong to.
            features: (V·B, D) pooled features of the backbone, for the online probe.
            embeddings: (V·B, E), which must not collapse.
        """
        self._named_watched.append(Watched.of(view, features, embeddings))

    def start_watching(self) -> None:
        """Record the encoder branch's outputs from now on. A monitor calls it."""
        self.encoder().watched = self._default_watched

    def watched(self) -> list[Watched]:
        """Return what the monitors see of this step, for each forward pass."""
        return self._named_watched or self._default_watched

    def clear_step(self) -> None:
        """Forget what the last step left. The engine calls it."""
        for values in (self.pending, self._named_watched, self._default_watched):
            values.clear()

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
            name: part.backbone
            for name, part in parts.items()
            if isinstance(part, Branch) and not part.frozen
        }

    def backbones_to_init(self) -> list[Backbone]:
        """Return the backbones that `--init` fills."""
        backbones = self.backbones()
        names = backbones if self.init_branches is None else self.init_branches
        for name in names:
            check_choice('name in init_branches', name, backbones)
        return [backbones[name] for name in names]

    def encoder(self) -> Branch:
        """Return the branch whose backbone is the method's result."""
        backbone = self.backbones()[self.encoder_branch]
        return next(each for each in self.branches() if each.backbone is backbone)


def build_after(previous: nn.Module, cfg: Any) -> Any:
    """Build the part that takes the output of `previous`. A built one is kept."""
    width = _output_width(previous)
    part = MODELS.build(cfg, default_args=dict(in_channels=width))
    if isinstance(part, nn.Sequential | nn.Linear) and not hasattr(
        part, 'out_channels'
    ):
        part.out_channels = _measure_width(part, width)  # type: ignore[assignment]
    return part


def _output_width(part: Any) -> int:
    if not hasattr(part, 'out_channels'):
        raise UserError(f'{type(part).__name__} must set self.out_channels.')
    return part.out_channels


@torch.no_grad()
def _measure_width(part: nn.Module, in_channels: int) -> int:
    was_training = part.training
    try:
        like = next(part.parameters(), torch.empty(0))
        return part.eval()(like.new_zeros(2, in_channels)).shape[1]
    except RuntimeError as error:
        raise UserError(
            f'{type(part).__name__} must take {in_channels} channels: {error}'
        ) from error
    finally:
        part.train(was_training)


def build_algorithm(cfg: Any) -> Algorithm:
    """Build a config's `model`."""
    algorithm = MODELS.build(cfg)
    check_instance(algorithm, Algorithm, 'selfsup.models')
    return algorithm
