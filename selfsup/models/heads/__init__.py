"""Heads, which map embeddings to losses."""

from selfsup.models.heads.byol import BYOLHead
from selfsup.models.heads.dino import DINOHead
from selfsup.models.heads.linear import LinearHead
from selfsup.models.heads.mae import MAEHead
from selfsup.models.heads.msn import MSNHead
from selfsup.models.heads.pic import PICHead
from selfsup.models.heads.simsiam import SimSiamHead

__all__ = [
    'BYOLHead',
    'DINOHead',
    'LinearHead',
    'MAEHead',
    'MSNHead',
    'PICHead',
    'SimSiamHead',
]
