"""The base class of all methods. The engine uses only this interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.datasets import ImageSource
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
    """Describes the optimizer step that was just taken.

    Attributes:
        progress: The run's progress at that step.
        lr: The learning rate of that step.
        loss_scale: The AMP loss scale of that step.
    """

    progress: Progress
    lr: float
    loss_scale: float


class Algorithm(nn.Module, ABC):
    """Base class of training methods, which define the networks and their loss.

    The engine updates each `Teacher` after each optimizer step, and saves the state
    dict. Each argument is a config dict or a built module. A config gets the output
    width of the previous module as `in_channels`.

    Args:
        backbone: Becomes `self.online.backbone`.
        neck: Becomes `self.online.neck`. None uses the pooled feature directly.
        head: Becomes `self.head`, if it is given.

    Attributes:
        encoder_branch: The name of the branch whose backbone is evaluated and exported.
        init_branches: The names of the branches whose backbones `--init` loads.
            Defaults to every `Branch` and `Teacher` that is not frozen.
        required_views: The views that `loss` needs, with one crop each. If it is not
            empty, any view that is not here or in `optional_views` is an error.
        optional_views: The other views that `loss` accepts.
        mask_generators: The mask generator of each masked view, by view name. The
            engine shows their masks in `views.jpg`.
        norm_groups: The number of BN groups, if the method splits the global batch into
            separate forward passes itself. If None, the engine synchronises BN over the
            ranks.
        supports_micro_batch: Whether the backbone may run in chunks.
        needs_augmentation: Whether the method learns from differences between views.
        expects_low_rank: Whether healthy embeddings may vary in only one direction, so
            that this is no sign of a collapse.
        frozen: Whether `freeze_backbone` was called.
        against_collapse: Advice to print when a collapse is detected, as full
            sentences.
        embed_channels: The width of the neck's output.
        progress: The run's progress, for schedules. Set by the engine.
        pending: Values that `loss` saves for `after_update`. It is a list because a
            step may call `loss` several times, or be skipped. It is cleared before each
            step.
    """

    encoder_branch = 'online'
    init_branches: tuple[str, ...] | None = None
    required_views: tuple[str, ...] = ()
    optional_views: tuple[str, ...] = ()
    mask_generators: Mapping[str, MaskGenerator] = {}
    norm_groups: int | None = None
    supports_micro_batch = True
    needs_augmentation = True
    expects_low_rank = False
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
        """Return scalars to log. The one named 'loss' is minimised.

        Each value is the mean on this rank. The engine averages over ranks.
        """

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.loss(batch)

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        """Check the views and allocate any tables. Called once, before training.

        Args:
            views: The number of crops and the size of each view, by name.
            num_images: The size of the training set.
        """
        if self.required_views:
            for name in views:
                check_choice('view', name, self.required_views + self.optional_views)
        for name in self.required_views:
            if name not in views or views[name].crops != 1:
                raise UserError(f'{type(self).__name__} needs one {name!r} view.')

    def prepare_networks(
        self, preprocess: Preprocess, views: Mapping[str, ViewShape], norm_eval: bool
    ) -> None:
        """Set up the networks for their inputs. Called before `prepare`.

        Args:
            norm_eval: Whether the backbones' BN layers stay in eval mode.
        """
        check_flag('norm_eval', norm_eval)
        if norm_eval:
            for backbone in self.backbones().values():
                backbone.norm_eval = True
                backbone.train(backbone.training)
        for branch in self.branches():
            branch.set_preprocess(preprocess)
        backbone = self.online.backbone
        backbone.check_channels(len(preprocess.mean))
        # Check the test size too, or the trained encoder could fail to embed images.
        backbone.check_size(*preprocess.shape)
        backbone.prepare({view[1:] for view in views.values()})

    def prepare_labels(self, dataset: ImageSource) -> None:
        """Check the training set's labels, and size any classifier for its classes."""

    def describe(self) -> Iterator[str]:
        """Yield log lines that describe derived settings, such as a queue size."""
        yield from ()

    def warnings(self, batch_size: int, optimizer: str) -> Iterator[str]:
        """Yield warnings about settings that are known to give poor results."""
        yield from ()

    def watch(self, view: View, features: Tensor, embeddings: Tensor) -> None:
        """Choose the outputs that the monitors use for this step. Call it in `loss`.

        By default they use the pooled feature and the embedding of the encoder branch.

        Args:
            view: The view that the rows belong to.
            features: (V·B, D) pooled features of the backbone, for the online probe.
            embeddings: (V·B, E) embeddings, for collapse detection.
        """
        self._named_watched.append(Watched.of(view, features, embeddings))

    def start_watching(self) -> None:
        """Start recording the encoder branch's outputs. Called by a monitor."""
        self.encoder().watched = self._default_watched

    def watched(self) -> list[Watched]:
        """Return this step's outputs for the monitors, one entry per forward pass."""
        return self._named_watched or self._default_watched

    def clear_step(self) -> None:
        """Clear the values saved during the last step. Called by the engine."""
        for values in (self.pending, self._named_watched, self._default_watched):
            values.clear()

    def before_step(self, index: Tensor) -> None:
        """Prepare for a step, given the global batch's image indices on the CPU."""

    def after_update(self, update: Update) -> None:
        """Update the method's state after an optimizer step, unless it was skipped."""

    def untraced_bytes(self, images: int) -> int:
        """Return the device memory in bytes that a small trial step does not reveal.

        Parameters, buffers and memory that grows in proportion to the batch size are
        already counted.

        Args:
            images: The size of the batch that `loss` gets.
        """
        return 0

    def freeze_backbone(self) -> None:
        """Freeze the online backbone's parameters and BN statistics."""
        self.frozen = True
        self.online.backbone.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> 'Algorithm':
        """Set the training mode. A frozen backbone stays in eval mode."""
        super().train(mode)
        self.online.backbone.train(mode and not self.frozen)
        return self

    def branches(self) -> list[Branch]:
        """List every `Branch`, including those inside teachers."""
        return [part for part in self.modules() if isinstance(part, Branch)]

    def compiled_parts(self) -> list[nn.Module]:
        """List the modules that the engine compiles separately."""
        backbones = (branch.backbone for branch in self.branches())
        return [part for backbone in backbones for part in backbone.compiled_parts()]

    def teachers(self) -> dict[str, Teacher]:
        """Return every `Teacher`, by its submodule name."""
        return {n: m for n, m in self.named_modules() if isinstance(m, Teacher)}

    def layer_decay_depths(self) -> dict[str, int]:
        """Return each backbone parameter's distance from the head, for layer decay."""
        counts = self.online.backbone.layer_decay_depths()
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
        """Return the backbones that `--init` loads weights into."""
        backbones = self.backbones()
        names = backbones if self.init_branches is None else self.init_branches
        for name in names:
            check_choice('name in init_branches', name, backbones)
        return [backbones[name] for name in names]

    def encoder(self) -> Branch:
        """Return the branch whose backbone is evaluated and exported."""
        backbone = self.backbones()[self.encoder_branch]
        return next(each for each in self.branches() if each.backbone is backbone)


def build_after(previous: nn.Module, cfg: Any) -> Any:
    """Build a module whose `in_channels` is the output width of `previous`.

    Args:
        cfg: A config dict, or a built module, which is used as it is.
    """
    width = _output_width(previous)
    part = MODELS.build(cfg, default_args=dict(in_channels=width))
    is_torch_layer = isinstance(part, nn.Sequential | nn.Linear)
    if is_torch_layer and not hasattr(part, 'out_channels'):
        part.out_channels = _measure_width(part, width)  # type: ignore[assignment]
    return part


def _output_width(part: Any) -> int:
    if not hasattr(part, 'out_channels'):
        raise UserError(f'{type(part).__name__} must set self.out_channels.')
    return part.out_channels


@torch.no_grad()
def _measure_width(part: nn.Module, in_channels: int) -> int:
    """Find the output width of `part` by running it on zeros."""
    was_training = part.training
    try:
        parameter = next(part.parameters(), torch.empty(0))
        return part.eval()(parameter.new_zeros(2, in_channels)).shape[1]
    except RuntimeError as error:
        raise UserError(
            f'{type(part).__name__} must take {in_channels} channels: {error}'
        ) from error
    finally:
        part.train(was_training)


def build_algorithm(cfg: Any) -> Algorithm:
    """Build the `model` section of a config, and check that it is an `Algorithm`."""
    algorithm = MODELS.build(cfg)
    check_instance(algorithm, Algorithm, 'selfsup.models')
    return algorithm
