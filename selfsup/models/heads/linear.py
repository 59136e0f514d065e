"""The linear classifier for linear probing and fine-tuning."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import check_choice, check_count, check_positive, check_range
from selfsup.registry import MODELS


@MODELS.register_module()
class LinearHead(nn.Module):
    """Maps (N, D) features to (N, num_classes) logits.

    Args:
        norm: The normalisation of the features. 'layer_l2' is a trainable LayerNorm
            followed by L2 normalisation, as in MSN. 'batch' is BN without affine
            parameters, so that one learning rate works for features of any scale.
            'none' turns it off.
        init_std: Weights are initialised from N(0, init_std²), and biases to zero.
        logit_limit: BYOL's α: a logit x becomes α·tanh(x/α).
        logit_penalty: The weight of BYOL's penalty on the mean squared logit.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        norm: str = 'none',
        init_std: float = 0.01,
        label_smoothing: float = 0.0,
        logit_limit: float | None = None,
        logit_penalty: float = 0.0,
    ) -> None:
        super().__init__()
        check_count('num_classes', num_classes)
        check_choice('norm', norm, ['none', 'batch', 'layer_l2'])
        check_range('init_std', init_std, 0, math.inf)
        check_range('label_smoothing', label_smoothing, 0, 1)
        check_range('logit_penalty', logit_penalty, 0, math.inf)
        if logit_limit is not None:
            check_positive('logit_limit', logit_limit)
        self.norm: nn.Module = nn.Identity()
        if norm == 'batch':
            self.norm = nn.BatchNorm1d(in_channels, affine=False)
        elif norm == 'layer_l2':
            self.norm = nn.LayerNorm(in_channels)
        self.unit_length = norm == 'layer_l2'
        self.fc = nn.Linear(in_channels, num_classes)
        nn.init.normal_(self.fc.weight, std=init_std)
        nn.init.zeros_(self.fc.bias)
        self.label_smoothing = label_smoothing
        self.logit_limit, self.logit_penalty = logit_limit, logit_penalty

    def forward(self, features: Tensor) -> Tensor:
        x = self.norm(features)
        logits = self.fc(F.normalize(x, dim=1) if self.unit_length else x)
        if self.logit_limit is None:
            return logits
        return self.logit_limit * (logits / self.logit_limit).tanh()

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        """Return the mean loss per image for (N, D) features.

        Args:
            target: (N,) class indices, (N, C) float soft labels, or (N, C) integer
                multi-labels, where 1 is present, 0 is absent and −1 is ignored.
        """
        logits = self(features)
        if target.ndim == 2 and not target.is_floating_point():
            present, counted = (x.to(logits.dtype) for x in (target == 1, target >= 0))
            per_class = F.binary_cross_entropy_with_logits(
                logits, present, counted, reduction='none'
            )
            loss = per_class.sum(1).mean()
        else:
            loss = F.cross_entropy(logits, target, label_smoothing=self.label_smoothing)
        return loss + self.logit_penalty * logits.square().mean()
