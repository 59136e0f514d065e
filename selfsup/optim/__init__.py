"""Turning gradients into updates."""

from selfsup.optim.wrapper import ScheduledOptimWrapper

__all__ = ['ScheduledOptimWrapper']
