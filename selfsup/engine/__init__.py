"""Deciding when things run."""

from selfsup.engine.runner import SelfSupRunner

__all__ = ['SelfSupRunner']
