"""The runner, the training and validation loops, hooks and optimizers."""

from selfsup.engine.runner import SelfSupRunner

__all__ = ['SelfSupRunner']
