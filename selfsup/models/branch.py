"""A backbone with its neck: one side of a Siamese network."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from selfsup.errors import UserError, check_choice
from selfsup.models.backbones import Backbone
from selfsup.models.layers.batch_norm import checkpointed
from selfsup.models.layers.drop_path import DropPath, draw_drop_paths
from selfsup.models.layers.sync_batch_norm import can_share_pass, shared_pass
from selfsup.ops.precision import at_least_fp32, autocast
from selfsup.structures import Features, Mask, View
from selfsup.transforms import MaskGenerator, Preprocess, RandomMask


class Watched(NamedTuple):
    """What the monitors see of one forward pass: a row for each of its B images.

    Attributes:
        seeds: (B,) seeds of the crops, which identify their images.
        features: (B, D) pooled features of the backbone, for the online probe.
        embeddings: (B, E), for the collapse alarm.
    """

    seeds: Tensor
    features: Tensor
    embeddings: Tensor

    @classmethod
    def of(cls, view: View, features: Tensor, embeddings: Tensor) -> 'Watched':
        """Keep the rows of the view's first crop, without their gradients."""
        rows = (each.detach()[: view.seeds.shape[1]] for each in (features, embeddings))
        return cls(view.seeds[0], *map(at_least_fp32, rows))


class Branch(nn.Module):
    """Runs a backbone and a neck on views of V crops from B images.

    Its methods apply the run's precision, `micro_batch` and drop path, so call the
    backbone only through them. They return fp32 with N = V·B rows, crop by crop. The
    neck always sees the whole batch.

    Attributes:
        precision: The type that the networks multiply in. The engine sets it.
        micro_batch: The most images whose activations the backbone may hold at a
            time. The engine sets it.
        recompute: Whether to recompute the backbone in the backward pass even if a
            view is one chunk, so that one view's activations are held at a time.
        frozen: Whether it holds fixed weights from elsewhere, as `FrozenEncoder` does.
        watched: If it is a list, each pass that pools a feature appends to it.
    """

    frozen = False

    def __init__(self, backbone: Backbone, neck: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.precision = 'fp32'
        self.micro_batch: int | None = None
        self.recompute = False
        self.watched: list[Watched] | None = None
        self.drop_paths = [m for m in backbone.modules() if isinstance(m, DropPath)]

    def expect_inputs(self, preprocess: Preprocess) -> None:
        """Receive the normalisation and test size of the run's views, before training."""

    def forward(
        self, view: View, mask_ratio: float = 0.0, mask: Mask | None = None
    ) -> Tensor:
        """Return the (N, D) embeddings: the neck's output for the pooled feature.

        Args:
            mask_ratio: Drop this fraction of the patches, at random.
            mask: A (V, B, ...) mask from `draw_mask`, in place of `mask_ratio`.
        """
        if mask_ratio:
            mask = self.draw_mask(RandomMask(mask_ratio), view)
        pooled = self._extract(view, ('pooled',), mask)['pooled']
        embeddings = self.project(pooled)
        if self.watched is not None:
            self.watched.append(Watched.of(view, pooled, embeddings))
        return embeddings

    def each(self, views: Sequence[View], mask_ratio: float = 0.0) -> list[Tensor]:
        """Return `[self(view) for view in views]`: each has its own BN statistics.

        On several ranks, views of one shape share a pass, and so BN's collectives.
        """
        if (
            len({view.images.shape for view in views}) > 1
            or self._is_recomputed(views[0])
            or not can_share_pass(self.backbone, self.neck)
        ):
            return [self(view, mask_ratio) for view in views]
        with shared_pass(self, len(views)):
            return list(self(reduce(View.join, views), mask_ratio).chunk(len(views)))

    def extract(self, view: View, *outputs: str, mask: Mask | None = None) -> Features:
        """Return the backbone's outputs, and compute only the requested ones.

        Args:
            outputs: Any of 'pooled', 'patches' and 'maps'.
            mask: A (V, B, ...) mask from `draw_mask`.
        """
        for name in outputs or [None]:
            check_choice('output', name, Features.NAMES)
        found = tree_map(at_least_fp32, self._extract(view, outputs, mask))
        if self.watched is not None and 'pooled' in found:
            self.watched.append(Watched.of(view, found['pooled'], found['pooled']))
        return Features(**found)

    def project(self, features: Tensor) -> Tensor:
        """Apply the neck to (M, D) features, such as some of the patch tokens."""
        with autocast(features.device, self.precision):
            return at_least_fp32(self.neck(features))

    def run_in_chunks(self, module: nn.Module, view: View, *inputs: Tensor) -> Tensor:
        """Call a large module such as a decoder with the backbone's precision and chunks.

        Args:
            module: Maps (N, ...) inputs to an (N, ...) output, each row on its own.
            view: The view that the rows of `inputs` belong to.
        """
        by_crop = [tensor.unflatten(0, view.seeds.shape) for tensor in inputs]

        def call(images: slice) -> Tensor:
            return module(*(tensor[:, images].flatten(0, 1) for tensor in by_crop))

        return at_least_fp32(self._in_chunks(module, call, view))

    def draw_mask(self, generator: MaskGenerator, view: View) -> Mask:
        """Return a (V, B, L) mask over the backbone's patches, from the view's seeds."""
        self.backbone.check_maskable()
        return generator(view.seeds, self.backbone.patch_grid(*view.images.shape[-2:]))

    def _extract(
        self, view: View, outputs: Collection[str], mask: Mask | None
    ) -> dict[str, Any]:
        if mask:
            self.backbone.check_maskable()
            _check_mask(mask, outputs)
        encode = partial(self._encode, view, outputs, mask)
        return self._in_chunks(self.backbone, encode, view)

    def _encode(
        self, view: View, outputs: Collection[str], mask: Mask | None, images: slice
    ) -> dict[str, Any]:
        def rows(tensor: Tensor) -> Tensor:
            return tensor[:, images].flatten(0, 1)

        draw_drop_paths(self.drop_paths, rows(view.seeds))
        inputs = self._backbone_input(rows(view.images))
        found = self.backbone.extract(inputs, outputs, mask and mask.map(rows))
        return {name: found[name] for name in outputs}

    def _backbone_input(self, images: Tensor) -> Tensor:
        return images

    def _count_chunks(self, view: View) -> int:
        images = view.seeds.shape[1]
        return math.ceil(images / (self.micro_batch or images))

    def _is_recomputed(self, view: View) -> bool:
        return self.recompute or self._count_chunks(view) > 1

    def _in_chunks(
        self, module: nn.Module, function: Callable[[slice], Any], view: View
    ) -> Any:
        """Call `function` on slices of the images, and concatenate its (N, ...) outputs."""
        with autocast(view.images.device, self.precision):
            if not self._is_recomputed(view):
                return function(slice(None))
            # Even chunks, so that no BN group is a small remainder.
            (crops, images), count = view.seeds.shape, self._count_chunks(view)
            bounds = pairwise(i * images // count for i in range(count + 1))
            chunks = [checkpointed(module, function, slice(*each)) for each in bounds]

        def concatenate(*parts: Tensor) -> Tensor:
            by_crop = [part.unflatten(0, (crops, -1)) for part in parts]
            return torch.cat(by_crop, dim=1).flatten(0, 1)

        return tree_map(concatenate, *chunks)


def _check_mask(mask: Mask, outputs: Collection[str]) -> None:
    if mask.token is not None:
        return
    if mask.kept is None:
        raise UserError(
            'This mask hides a different number of patches in each crop, so they cannot '
            'be dropped. Replace them: pass mask.with_token(token).'
        )
    if 'maps' in outputs:
        raise UserError(
            "Dropped patches leave no feature map. Request 'patches', or pass "
            'mask.with_token(token).'
        )
