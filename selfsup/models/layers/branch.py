"""A backbone with its neck: one side of a Siamese network."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from selfsup.models.layers.batch_norm import statistics_kept
from selfsup.models.layers.drop_path import DropPath, draw_drop_paths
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
    """

    def __init__(self, backbone: 'Backbone', neck: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.precision = 'fp32'
        self.micro_batch: int | None = None
        self.drop_paths = [m for m in backbone.modules() if isinstance(m, DropPath)]

    def forward(self, view: View, mask_ratio: float = 0.0) -> Tensor:
        with autocast(view.images.device, self.precision):
            return at_least_fp32(self.neck(self._features(view, mask_ratio)))

    def _features(self, view: View, mask_ratio: float) -> Tensor:
        images = view.seeds.shape[1]
        if self.micro_batch is None or images <= self.micro_batch:
            return self._encode(view, mask_ratio).flatten(0, 1)
        # Even chunks, so that no BN group is a small remainder.
        count = -(-images // self.micro_batch)
        chunks = [
            checkpoint(
                self._encode,
                view.part(slice(i * images // count, (i + 1) * images // count)),
                mask_ratio,
                use_reentrant=False,
                context_fn=self._contexts,
            )
            for i in range(count)
        ]
        return torch.cat(chunks, dim=1).flatten(0, 1)

    def _contexts(self) -> tuple[AbstractContextManager, AbstractContextManager]:
        """Wrap a chunk's first pass and its recomputation, which BN must not count."""
        return nullcontext(), statistics_kept(self.backbone)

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
