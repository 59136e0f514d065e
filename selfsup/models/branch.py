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
from selfsup.models.layers.sync_batch_norm import can_join_passes, joined_passes
from selfsup.models.output_cache import OutputCache
from selfsup.ops.precision import at_least_fp32, autocast
from selfsup.structures import CROP_ID, Features, Mask, View
from selfsup.transforms import MaskGenerator, Preprocess, RandomMask


class Watched(NamedTuple):
    """The outputs of one forward pass that the monitors use, one row per image.

    Attributes:
        seeds: (B,) seeds of the crops, which identify their images.
        features: (B, D) pooled features of the backbone, for the online probe.
        embeddings: (B, E) embeddings, for collapse detection.
    """

    seeds: Tensor
    features: Tensor
    embeddings: Tensor

    @classmethod
    def of(cls, view: View, features: Tensor, embeddings: Tensor) -> 'Watched':
        """Keep the rows of the view's first crop, detached and in at least fp32."""
        rows = (each.detach()[: view.seeds.shape[1]] for each in (features, embeddings))
        return cls(view.seeds[0], *map(at_least_fp32, rows))


class Branch(nn.Module):
    """Runs a backbone and a neck on views that have V crops of each of B images.

    Its methods apply the run's precision, `micro_batch` and drop path, so call the
    backbone only through them. They return fp32 tensors with N = V·B rows: the first
    crop of all images, then the second, and so on. The neck always gets the full batch.

    Attributes:
        precision: The autocast precision. Set by the engine.
        micro_batch: The maximum number of images whose backbone activations are kept in
            memory at a time. Set by the engine.
        recompute: Whether to use activation checkpointing even if a view fits in one
            chunk, so that only one view's activations are in memory at a time.
        frozen: Whether the weights are pretrained and fixed, as in `FrozenEncoder`.
        cache: Holds the frozen layers' outputs for fixed views. Set by the engine.
        watched: If not None, each forward pass that computes the pooled feature appends
            its outputs to this list.
    """

    frozen = False

    def __init__(self, backbone: Backbone, neck: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.precision = 'fp32'
        self.micro_batch: int | None = None
        self.recompute = False
        self.cache: OutputCache | None = None
        self.watched: list[Watched] | None = None
        self.drop_paths = [m for m in backbone.modules() if isinstance(m, DropPath)]

    def set_preprocess(self, preprocess: Preprocess) -> None:
        """Receive the run's normalisation and test size. Called before training."""

    def forward(
        self, view: View, mask_ratio: float = 0.0, mask: Mask | None = None
    ) -> Tensor:
        """Return the (N, D) embeddings: the neck's output for the pooled feature.

        Args:
            mask_ratio: The fraction of the patches to drop at random.
            mask: A (V, B, ...) mask from `draw_mask`, instead of `mask_ratio`.
        """
        if mask_ratio:
            mask = self.draw_mask(RandomMask(mask_ratio), view)
        pooled = self._extract(view, ('pooled',), mask)['pooled']
        embeddings = self.project(pooled)
        if self.watched is not None:
            self.watched.append(Watched.of(view, pooled, embeddings))
        return embeddings

    def each(self, views: Sequence[View], mask_ratio: float = 0.0) -> list[Tensor]:
        """Return `[self(view) for view in views]`, with BN statistics per view.

        On multiple ranks, views of the same shape run in one forward pass where
        possible, so that SyncBN needs fewer all-reduces.
        """
        if (
            len({view.images.shape for view in views}) > 1
            or self._is_recomputed(views[0])
            or not can_join_passes(self.backbone, self.neck)
        ):
            return [self(view, mask_ratio) for view in views]
        with joined_passes(self, len(views)):
            return list(self(reduce(View.join, views), mask_ratio).chunk(len(views)))

    def together(self, views: Sequence[View]) -> Tensor:
        """Return the (V, B, D) embeddings of the V crops of all `views`.

        The backbone runs once per view. The neck runs once, so its BN sees all crops.
        """
        pooled = [self._extract(view, ('pooled',), None)['pooled'] for view in views]
        embeddings = self.project(torch.cat(pooled))
        if self.watched is not None:
            self.watched.append(Watched.of(views[0], pooled[0], embeddings))
        return embeddings.unflatten(0, (-1, views[0].seeds.shape[1]))

    def extract(self, view: View, *outputs: str, mask: Mask | None = None) -> Features:
        """Compute and return only the requested outputs of the backbone.

        Args:
            outputs: Any of 'pooled', 'patches' and 'maps'.
            mask: A (V, B, ...) mask from `draw_mask`.
        """
        for name in outputs or [None]:
            check_choice('output', name, Features.NAMES)
        features = tree_map(at_least_fp32, self._extract(view, outputs, mask))
        if self.watched is not None and 'pooled' in features:
            self.watched.append(
                Watched.of(view, features['pooled'], features['pooled'])
            )
        return Features(**features)

    def project(self, features: Tensor, neck: nn.Module | None = None) -> Tensor:
        """Apply the neck to (M, D) features, such as some of the patch tokens.

        Args:
            neck: Another neck to apply instead, in the same precision.
        """
        with autocast(features.device, self.precision):
            return at_least_fp32((self.neck if neck is None else neck)(features))

    def run_in_chunks(self, module: nn.Module, view: View, *inputs: Tensor) -> Tensor:
        """Run a large module, such as a decoder, in chunks like the backbone.

        The backbone's precision and `micro_batch` apply.

        Args:
            module: Maps (N, ...) inputs to an (N, ...) output. It must process each row
                independently.
            view: The view that the rows of `inputs` belong to.
        """
        by_crop = [tensor.unflatten(0, view.seeds.shape) for tensor in inputs]

        def call(images: slice) -> Tensor:
            return module(*(tensor[:, images].flatten(0, 1) for tensor in by_crop))

        return at_least_fp32(self._in_chunks(module, call, view))

    def draw_mask(self, generator: MaskGenerator, view: View) -> Mask:
        """Return a (V, B, L) mask over the L patches, drawn from the view's seeds."""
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
        """Run the backbone on all crops of a slice of the images."""

        def rows(tensor: Tensor) -> Tensor:
            return tensor[:, images].flatten(0, 1)

        draw_drop_paths(self.drop_paths, rows(view.seeds))
        ids = None
        if self.cache and CROP_ID in view.extras and mask is None:
            ids = rows(view.extras[CROP_ID])
        inputs = rows(view.images)
        features = self._run_backbone(inputs, outputs, mask and mask.map(rows), ids)
        return {name: features[name] for name in outputs}

    def _run_backbone(
        self,
        images: Tensor,
        outputs: Collection[str],
        mask: Mask | None,
        ids: Tensor | None,
    ) -> dict[str, Any]:
        """Run the backbone. With the crops' (N,) `ids`, the cache may be used."""
        backbone = self.backbone
        if self.cache is None or ids is None or 'maps' in outputs:
            return backbone.extract(images, outputs, mask)
        hidden = self.cache(backbone.forward_frozen, images, ids)
        return backbone.extract_trained(hidden, images, outputs)

    def _count_chunks(self, view: View) -> int:
        images = view.seeds.shape[1]
        return math.ceil(images / (self.micro_batch or images))

    def _is_recomputed(self, view: View) -> bool:
        return self.recompute or self._count_chunks(view) > 1

    def _in_chunks(
        self, module: nn.Module, function: Callable[[slice], Any], view: View
    ) -> Any:
        """Call `function` on slices of the images, and join its (N, ...) outputs."""
        with autocast(view.images.device, self.precision):
            if not self._is_recomputed(view):
                return function(slice(None))
            # Use chunks of nearly equal size, so that BN never gets a tiny last chunk.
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
            'This mask hides a different number of patches in each crop, so the '
            'patches cannot be dropped. Pass mask.with_token(token) to replace them '
            'instead.'
        )
    if 'maps' in outputs:
        raise UserError(
            'A feature map cannot be built when patches are dropped. Request '
            "'patches', or pass mask.with_token(token)."
        )
