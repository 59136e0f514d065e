"""The base class of backbones."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.errors import UserError, check_count
from selfsup.models.layers.batch_norm import batch_norms, preserve_statistics
from selfsup.registry import MODELS
from selfsup.structures import Mask


class Backbone(nn.Module, ABC):
    """Maps normalised (N, C, H, W) images to features.

    A subclass must set `out_channels`, define `forward` and initialise its own weights.
    Everything else is optional.

    Attributes:
        in_channels: The number of input channels. If set, the data is checked against
            it.
        out_channels: The width of the pooled feature.
        maskable: Whether `extract` accepts a mask, and `patch_grid` and `patch_stride`
            are defined.
        final_norm: The submodule name of the norm layer after the last block, if any.
        norm_eval: Whether BN layers stay in eval mode during training.
        can_join_passes: Whether BN layers are the only layers that mix samples, and
            they get the samples in order along the first axis. If so, two views may run
            in one forward pass on multiple ranks.
        can_recompute_blocks: Whether the backbone implements `recompute_blocks`.
        recompute_blocks: Whether to use activation checkpointing for each block. The
            engine sets it when one BN group would not fit in memory.
        frozen_blocks: How many of the first blocks `train_last_blocks` has frozen.
        can_split: Whether `forward_frozen` and `extract_trained` are defined.
    """

    in_channels: int | None = None
    out_channels: int
    maskable = False
    final_norm: str | None = None
    norm_eval = False
    can_join_passes = False
    can_recompute_blocks = False
    recompute_blocks = False
    frozen_blocks = 0
    can_split = False

    _frozen_layers: Collection[str] = ()  # names, since SyncBN replaces the layers
    _arguments: tuple[tuple, dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> 'Backbone':
        backbone = super().__new__(cls)
        vars(backbone)['_arguments'] = args, kwargs  # for `to_config`
        return backbone

    def to_config(self) -> dict[str, Any]:
        """Return the config that rebuilds this backbone, to store in checkpoints."""
        args, kwargs = self._arguments
        names = inspect.signature(type(self).__init__).parameters
        given = dict(zip(list(names)[1:], args, strict=False)) | kwargs
        return dict(given, type=MODELS.name_of(type(self)) or type(self))

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """Return the (N, out_channels) pooled feature, after the final norm."""

    def feature_maps(self, images: Tensor) -> dict[int, Tensor]:
        """Return (N, C, H/stride, W/stride) feature maps, by stride."""
        raise UserError(f'{type(self).__name__} does not provide feature maps.')

    def extract(
        self, images: Tensor, outputs: Collection[str], mask: Mask | None = None
    ) -> dict[str, Any]:
        """Return at least the requested `outputs`, keyed by their `Features` names.

        The default calls `forward` and `feature_maps`. Override it to support masks, or
        to compute both in one forward pass.

        Args:
            outputs: Any of 'pooled', 'patches' and 'maps'.
            mask: An (N, ...) mask. It is passed only to a `maskable` backbone.
        """
        features: dict[str, Any] = {}
        if 'pooled' in outputs:
            features['pooled'] = self(images)
        if 'patches' in outputs or 'maps' in outputs:
            with preserve_statistics(self) if features else nullcontext():
                features |= outputs_of_maps(self.feature_maps(images))
        return features

    def patch_grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of patches in an image of this size."""
        raise NotImplementedError

    def patch_stride(self) -> int:
        """Return the distance in pixels from one patch to the next."""
        raise NotImplementedError

    def check_maskable(self) -> None:
        """Raise `UserError` if the backbone does not support masks."""
        if not self.maskable:
            raise UserError(
                'This backbone cannot drop or replace patches. Masks need a plain ViT.'
            )

    def check_channels(self, channels: int) -> None:
        """Raise `UserError` if the backbone expects a different number of channels."""
        if (self.in_channels or channels) != channels:
            raise UserError(
                f'The backbone takes {self.in_channels} channel(s), and '
                f'preprocess.mean and preprocess.std have {channels}.'
            )

    def check_size(self, height: int, width: int) -> None:
        """Raise `UserError` if the backbone does not support this image size."""

    def prepare(self, sizes: Iterable[tuple[int, int]]) -> None:
        """Prepare for training on views of these (height, width) sizes."""
        for size in sizes:
            self.check_size(*size)

    def blocks(self) -> list[nn.Module]:
        """List the repeated blocks, for layer decay, sharding and compilation."""
        return []

    def compiled_parts(self) -> list[nn.Module]:
        """List the modules that the engine compiles separately."""
        return self.blocks()

    def train_last_blocks(self, count: float) -> None:
        """Freeze all layers before the last `count` blocks, and keep them in eval mode.

        In a network that lists no blocks, each convolution or linear layer is one.
        A first layer for other than grey or RGB images is not frozen, because `--init`
        gives all its channels the same weights.

        Args:
            count: A number of blocks, or a fraction of them, which is rounded up.
        """
        blocks = self.blocks() or [
            m for m in self.modules() if isinstance(m, nn.Conv2d | nn.Linear)
        ]
        if isinstance(count, float) and 0 < count < 1:
            count = math.ceil(count * len(blocks))
        else:
            check_count('trained_blocks, unless it is a fraction below 1,', count)
        if count >= len(blocks):
            return
        self.frozen_blocks = len(blocks) - int(count)
        trained = {
            p for each in blocks[self.frozen_blocks :] for p in each.parameters()
        }
        frozen = set(takewhile(lambda p: p not in trained, self.parameters()))
        if self.in_channels not in (None, 1, 3):
            filters = (p for p in self.parameters() if p.ndim == 4)
            frozen.discard(next(filters, None))
            self.can_split = False
        for parameter in frozen:
            parameter.requires_grad_(False)
        layers = {m for block in blocks[: self.frozen_blocks] for m in block.modules()}
        layers |= {m for m in batch_norms(self) if m.weight in frozen}
        self._frozen_layers = [n for n, m in self.named_modules() if m in layers]
        self.train(self.training)

    def forward_frozen(self, images: Tensor) -> Tensor:
        """Return the output of the last frozen block, with one row per image."""
        raise NotImplementedError

    def extract_trained(
        self, hidden: Tensor, images: Tensor, outputs: Collection[str]
    ) -> dict[str, Any]:
        """Like `extract`, given the images' `forward_frozen`. It gives no 'maps'."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> 'Backbone':
        """Set the training mode. With `norm_eval`, BN layers stay in eval mode."""
        super().train(mode)
        if self.norm_eval:
            for layer in batch_norms(self):
                layer.eval()
        for name in self._frozen_layers:
            self.get_submodule(name).training = False
        return self

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to eval mode temporarily, so that BN statistics do not change."""
        was_training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(was_training)

    def skip_final_norm(self) -> AbstractContextManager:
        """Bypass the final norm from now until the returned context exits."""
        if self.final_norm is None:
            return nullcontext()
        layer = self.get_submodule(self.final_norm)
        return layer.register_forward_hook(lambda _, inputs, output: inputs[0])

    def layer_decay_depths(self) -> dict[str, int]:
        """Return each parameter's distance from the head, for layer-wise lr decay.

        Parameters after the last block count as the head, with distance 0. Parameters
        before the first block count as one more layer.
        """
        blocks = self.blocks()
        if not blocks:
            raise UserError(f'{type(self).__name__} has no blocks for layer_decay.')
        depths = {p: n for n, b in enumerate(blocks, 1) for p in b.parameters()}
        counts, depth = {}, 0
        for name, parameter in self.named_parameters():
            if parameter in depths:
                depth = depths[parameter]
            elif depth == len(blocks):
                depth += 1
            counts[name] = len(blocks) + 1 - depth
        return counts


class ConvBackbone(Backbone, ABC):
    """A backbone whose pooled feature is the mean of its last feature map."""

    def extract(
        self, images: Tensor, outputs: Collection[str], mask: Mask | None = None
    ) -> dict[str, Any]:
        if set(outputs) == {'pooled'}:
            return {'pooled': self(images)}
        maps = self.feature_maps(images)
        return dict(outputs_of_maps(maps), pooled=maps[max(maps)].mean((2, 3)))


def outputs_of_maps(maps: dict[int, Tensor]) -> dict[str, Any]:
    """Return the `maps` and `patches` outputs for feature maps keyed by stride.

    `patches` is the last map, reshaped to (N, H·W, C).
    """
    return dict(maps=maps, patches=maps[max(maps)].flatten(2).mT)


def outputs_of_patches(
    patches: Tensor, grid: tuple[int, int], stride: int
) -> dict[str, Any]:
    """Return a ViT's (N, L, D) `patches`, and `maps` if no patch was dropped."""
    if patches.shape[1] != grid[0] * grid[1]:
        return dict(patches=patches)
    return dict(patches=patches, maps={stride: patches.mT.unflatten(2, grid)})


def replace_hidden(patches: Tensor, mask: Mask) -> Tensor:
    """Replace the masked rows of (N, L, D) patches with the mask token."""
    assert mask.token is not None
    return torch.where(mask.hidden[..., None], mask.token, patches)
