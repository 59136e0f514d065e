"""What a run does beside learning."""

from selfsup.engine.hooks.checkpoint import CheckpointHook
from selfsup.engine.hooks.logger import LoggerHook
from selfsup.engine.hooks.monitor import MonitorHook
from selfsup.engine.hooks.sample_views import SampleViewsHook

__all__ = ['CheckpointHook', 'LoggerHook', 'MonitorHook', 'SampleViewsHook']
