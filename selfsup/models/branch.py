"""A backbone with its neck: one side of a Siamese network."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from selfsup.models.layers.batch_norm import checkpointed
from selfsup.models.layers.drop_path import DropPath, draw_drop_paths
from selfsup.models.layers.sync_batch_norm import can_share_pass, shared_pass
from selfsup.ops.precision import at_least_fp32, autocast
from selfsup.ops.seeds import kept_patches
from selfsup.structures import View

if TYPE_CHECKING:
    from selfsup.models.backbones import Backbone


class Branch(nn.Module):
    """Maps a view of V crops from B images to (V·B, D) embeddings, crop by crop.

    Reduced precision stays inside: what comes out is fp32, so heads and losses are
    exact without having to ask. The neck always sees the whole batch.

    Attributes:
        precision: What the networks multiply in. The engine sets it.
        micro_batch: The most images whose activations the backbone may hold at a
            time. The engine sets it.
        recompute: Whether to recompute the backbone in the backward pass even if a
            view is one chunk, so that one view's activations are held at a time.
    """

    def __init__(self, backbone: 'Backbone', neck: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.precision = 'fp32'
        self.micro_batch: int | None = None
        self.recompute = False
        self.drop_paths = [m for m in backbone.modules() if isinstance(m, DropPath)]

    def forward(self, view: View, mask_ratio: float = 0.0) -> Tensor:
        with autocast(view.images.device, self.precision):
            return at_least_fp32(self.neck(self._features(view, mask_ratio)))

    def each(self, views: Sequence[View]) -> list[Tensor]:
        """Return `[self(view) for view in views]`: each has BN statistics of its own.

        On several ranks, views of one shape share a pass and so BN's collectives.
        """
        if (
            len({view.images.shape for view in views}) > 1
            or self._is_recomputed(views[0])
            or not can_share_pass(self.backbone, self.neck)
        ):
            return [self(view) for view in views]
        with shared_pass(self, len(views)):
            return list(self(reduce(View.join, views)).chunk(len(views)))

    def _count_chunks(self, view: View) -> int:
        images = view.seeds.shape[1]
        return math.ceil(images / (self.micro_batch or images))

    def _is_recomputed(self, view: View) -> bool:
        return self.recompute or self._count_chunks(view) > 1

    def _features(self, view: View, mask_ratio: float) -> Tensor:
        if not self._is_recomputed(view):
            return self._encode(view, mask_ratio).flatten(0, 1)
        # Even chunks, so that no BN group is a small remainder.
        images, count = view.seeds.shape[1], self._count_chunks(view)
        bounds = pairwise(i * images // count for i in range(count + 1))
        chunks = [
            checkpointed(
                self.backbone, self._encode, view.part(slice(*each)), mask_ratio
            )
            for each in bounds
        ]
        return torch.cat(chunks, dim=1).flatten(0, 1)

    def _encode(self, view: View, mask_ratio: float) -> Tensor:
        images, seeds = view.images.flatten(0, 1), view.seeds.flatten()
        draw_drop_paths(self.drop_paths, seeds)
        if mask_ratio:
            patches = self.backbone.count_patches(*images.shape[-2:])
            keep = kept_patches(seeds, patches, mask_ratio)
            features = self.backbone.forward_kept(images, keep)
        else:
            features = self.backbone(images)
        return features.unflatten(0, view.seeds.shape)
