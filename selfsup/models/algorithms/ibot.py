"""Image BERT pre-training with an online tokenizer (Zhou et al., arXiv:2111.07832)."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import UserError, check_instance
from selfsup.models.algorithms.base import Update, build_after
from selfsup.models.algorithms.dino import DINO
from selfsup.models.layers import Teacher
from selfsup.models.layers.batch_norm import batch_norms
from selfsup.ops.objectives import prototypes_used, spread
from selfsup.ops.prototype_loss import peak_bytes
from selfsup.ops.schedules import ScheduleLike
from selfsup.registry import MASK_GENERATORS, MODELS
from selfsup.structures import Batch, Mask, View, ViewShape
from selfsup.transforms import MaskGenerator


@MODELS.register_module()
class IBOT(DINO):
    """DINO, where the student also predicts the teacher's scores for masked patches.

    The student's global crops are masked, and the teacher's are not.

    Args:
        head: A `DINOHead`. The patches get their own centre.
        mask: The mask generator, or its config.
        patch_neck: If given, patches get this neck and their own prototypes. Otherwise
            they share both with the pooled feature.
    """

    centers_all_patches = True  # and not only the masked ones

    def __init__(
        self,
        backbone: Any,
        neck: Any,
        head: Any,
        momentum: ScheduleLike,
        mask: Any,
        patch_neck: Any = None,
    ) -> None:
        super().__init__(backbone, neck, head, momentum)
        vit: Any = self.online.backbone
        vit.check_maskable()
        self.mask = MASK_GENERATORS.build(mask) if isinstance(mask, Mapping) else mask
        check_instance(self.mask, MaskGenerator, 'selfsup.transforms')
        self.mask_generators = dict(view1=self.mask, view2=self.mask)
        if hasattr(vit, 'mask_token'):
            vit.mask_token.requires_grad_()
        else:
            self.mask_token = nn.Parameter(torch.zeros(vit.out_channels))

        self.patch_neck = self.teacher_patch_neck = None
        if patch_neck is None:
            self.patch_head = copy.deepcopy(self.head)
            self.patch_head.prototypes = self.head.prototypes
        else:
            self.patch_neck = build_after(vit, patch_neck)
            self.patch_head = build_after(self.patch_neck, copy.deepcopy(head))
            self.teacher_patch_neck = Teacher(self.patch_neck, momentum)
            self.teacher_patch_prototypes = Teacher(
                self.patch_head.prototypes, momentum
            )
        neck = self.online.neck if self.patch_neck is None else self.patch_neck
        if batch_norms(neck):
            raise UserError(
                'The neck of the patches cannot have batch norm, because the number of '
                'masked patches varies. Set its hidden_norm=False.'
            )

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        super().prepare(views, num_images)
        self.grid = self.online.backbone.patch_grid(*views['view1'][1:])

    def untraced_bytes(self, images: int) -> int:
        return peak_bytes(images * math.prod(self.grid), len(self.patch_head.center))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        (both, *local), by_crop = self.crops_of(batch), (-1, len(batch['index']))
        mask, masked = self._draw_mask(both)
        teacher = self.teacher.extract(both, 'pooled', 'patches')
        student = self.online.extract(both, 'pooled', 'patches', mask=mask)

        target = self.teacher.project(teacher.pooled)
        self.watch(both, teacher.pooled, target)
        scores = self.teacher_prototypes(target)
        crops = torch.cat(
            [self.online.project(student.pooled), *map(self.online, local)]
        )
        cls_loss = self.head(
            crops.unflatten(0, by_crop), scores.unflatten(0, by_crop), self.progress
        )

        # The mean over each crop's masked patches, and then over all crops.
        hidden = mask.hidden.flatten(0, 1).to(target.dtype)
        weights = hidden / (hidden.sum(1, keepdim=True).clamp(min=1) * len(hidden))
        predicted = student.patches.flatten(0, 1)[masked]
        predicted = self.online.project(predicted, self.patch_neck)
        patch_targets, centered = self._teacher_patches(teacher.patches, masked)
        shared = self.patch_neck is None
        ema = self.teacher_prototypes if shared else self.teacher_patch_prototypes
        prototypes = ema.branch.vectors()
        patch_loss = self.patch_head.patch_loss(
            predicted,
            patch_targets,
            prototypes,
            weights.flatten()[masked],
            self.progress,
        )

        patch_sums = prototypes @ F.normalize(centered, dim=1).sum(0)
        self.pending.append((scores.sum(0), len(scores), patch_sums, len(centered)))
        terms = {'loss': cls_loss + patch_loss, 'cls_loss': cls_loss}
        return self.with_regularizer(terms, student.pooled) | {
            'patch_loss': patch_loss,
            'spread': spread(target),
            'prototypes_used': prototypes_used(scores - self.head.center),
        }

    def with_regularizer(
        self, terms: dict[str, Tensor], pooled: Tensor
    ) -> dict[str, Tensor]:
        """Add any loss on the student's (2·B, D) features of the global crops."""
        return terms

    def _draw_mask(self, view: View) -> tuple[Mask, Tensor]:
        """Return the view's mask, and the flat indices of its masked patches."""
        # Drawn on the CPU, because their number sets the shape of the heads' input.
        hidden = self.mask(view.host_seeds, self.grid).hidden
        hidden, masked = (
            tensor.to(view.images.device, non_blocking=True)
            for tensor in (hidden, hidden.flatten().nonzero()[:, 0])
        )
        owner: Any = self if hasattr(self, 'mask_token') else self.online.backbone
        return Mask(hidden).with_token(owner.mask_token), masked

    def _teacher_patches(
        self, patches: Tensor, masked: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the embeddings of the masked patches, and those for the centre."""
        patches = patches.flatten(0, 1)
        if self.centers_all_patches:
            embeddings = self.teacher.project(patches, self.teacher_patch_neck)
            return embeddings[masked], embeddings
        embeddings = self.teacher.project(patches[masked], self.teacher_patch_neck)
        return embeddings, embeddings

    def after_update(self, update: Update) -> None:
        totals = [sum(parts) for parts in zip(*self.pending, strict=True)]
        self.head.move_center(*totals[:2])
        self.patch_head.move_center(*totals[2:])
