"""Blends a backbone's trained weights with its initial ones, and scores the blends."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from selfsup.datasets import ImageSource
from selfsup.datasets.sources.subset import Subset
from selfsup.datasets.splits import sample
from selfsup.models.backbones import Backbone, build_backbone


def blend_state(
    backbone: Backbone, start: Mapping[str, Tensor], fraction: float
) -> dict[str, Tensor]:
    """Return the state dict that lies `fraction` of the way from `start` to `backbone`.

    Entries that `start` lacks did not change in training.
    """
    state = backbone.state_dict()
    for name, initial in start.items():
        old, new = initial.to(state[name].device), state[name]
        if new.is_floating_point():
            state[name] = old.lerp(new, fraction)
        elif not fraction:
            state[name] = old
    return state


class Blends(Backbone):
    """Concatenates the features of several blends. Frozen blocks run only once.

    Args:
        backbone, start, fractions: See `blend_state`.
    """

    def __init__(
        self,
        backbone: Backbone,
        start: Mapping[str, Tensor],
        fractions: Sequence[float],
    ) -> None:
        super().__init__()
        self.members: list[Backbone] = []
        for fraction in fractions:
            with torch.random.fork_rng(devices=[]):
                member = build_backbone(copy.deepcopy(backbone.to_config()))
            member.load_state_dict(blend_state(backbone, start, fraction))
            member.frozen_blocks = backbone.frozen_blocks if backbone.can_split else 0
            self.members.append(member)
        self.layers = nn.ModuleList(self.members)
        self.out_channels = len(fractions) * backbone.out_channels

    def forward(self, images: Tensor) -> Tensor:
        first = self.members[0]
        if not first.frozen_blocks:
            return torch.cat([each(images) for each in self.members], dim=1)
        hidden = first.forward_frozen(images)
        outputs = (m.extract_trained(hidden, images, ['pooled']) for m in self.members)
        return torch.cat([each['pooled'] for each in outputs], dim=1)


def labelled_sample(images: ImageSource, count: int) -> ImageSource | None:
    """Return up to `count` images with one label each, or None if none has one."""
    if not images.classes or images.labels.ndim != 1:
        return None
    labelled = np.flatnonzero(images.labels >= 0)
    return sample(Subset(images, labelled), count) if len(labelled) else None


def scorable_rows(labels: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Return the rows whose class has two or more images, and their labels from 0."""
    rows = np.flatnonzero(np.bincount(labels)[labels] > 1)
    return rows, torch.from_numpy(np.unique(labels[rows], return_inverse=True)[1])
