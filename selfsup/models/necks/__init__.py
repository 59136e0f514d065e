"""Mapping features to embeddings."""

from selfsup.models.necks.mlp import MLPNeck

__all__ = ['MLPNeck']
