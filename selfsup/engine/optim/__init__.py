"""Optimizers, parameter groups, schedules and the optimizer wrapper."""

from selfsup.engine.optim.lars import LARS
from selfsup.engine.optim.muon import Muon
from selfsup.engine.optim.wrapper import ScheduledOptimWrapper

__all__ = ['LARS', 'Muon', 'ScheduledOptimWrapper']
