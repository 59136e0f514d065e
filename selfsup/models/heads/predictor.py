"""The predictor, which maps the embedding of one view to that of another."""

from typing import Any

from torch import nn

from selfsup.errors import UserError
from selfsup.registry import MODELS


def build_predictor(cfg: Any, channels: int) -> nn.Module:
    """Build a neck from `channels` to `channels`. None is the identity."""
    if cfg is None:
        return nn.Identity()
    predictor = MODELS.build(cfg, default_args=dict(in_channels=channels))
    if getattr(predictor, 'out_channels', channels) != channels:
        raise UserError(
            "The predictor's out_channels must equal the neck's out_channels, "
            f'{channels}.'
        )
    return predictor
