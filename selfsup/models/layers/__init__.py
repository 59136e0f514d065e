"""Layers that backbones, necks, heads and algorithms have in common."""

from selfsup.models.layers.drop_path import DropPath
from selfsup.models.layers.teacher import Teacher

__all__ = ['DropPath', 'Teacher']
