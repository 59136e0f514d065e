"""Backbones, which map images to features."""

from selfsup.models.backbones.base import Backbone
from selfsup.models.backbones.build import build_backbone
from selfsup.models.backbones.convnet import ConvNet
from selfsup.models.backbones.linear_stem_resnet import LinearStemResNet
from selfsup.models.backbones.module import ModuleBackbone
from selfsup.models.backbones.resnet import ResNet
from selfsup.models.backbones.vit import MaskedViT

__all__ = [
    'Backbone',
    'ConvNet',
    'LinearStemResNet',
    'MaskedViT',
    'ModuleBackbone',
    'ResNet',
    'build_backbone',
]
