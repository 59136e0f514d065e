"""Blocks that model parts share."""

from selfsup.models.layers.branch import Branch
from selfsup.models.layers.drop_path import DropPath
from selfsup.models.layers.teacher import Teacher

__all__ = ['Branch', 'DropPath', 'Teacher']
