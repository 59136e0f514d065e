"""Mapping images to features."""

from selfsup.models.backbones.base import Backbone, build_backbone
from selfsup.models.backbones.vit import MaskedViT

__all__ = ['Backbone', 'MaskedViT', 'build_backbone']
