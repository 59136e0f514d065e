"""Mapping embeddings to losses."""

from selfsup.models.heads.msn import MSNHead

__all__ = ['MSNHead']
