"""Necks, which map features to embeddings."""

from selfsup.models.necks.mlp import MLPNeck
from selfsup.models.necks.none import NoNeck

__all__ = ['MLPNeck', 'NoNeck']
