"""The network that maps one view's embedding to another's."""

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
        raise UserError(f"The predictor's out_channels must be the neck's, {channels}.")
    return predictor
