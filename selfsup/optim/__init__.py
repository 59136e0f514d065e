"""Turning gradients into updates."""

from selfsup.optim.lars import LARS
from selfsup.optim.muon import Muon
from selfsup.optim.wrapper import ScheduledOptimWrapper

__all__ = ['LARS', 'Muon', 'ScheduledOptimWrapper']
