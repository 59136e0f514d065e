"""What a run does beside learning."""

from selfsup.engine.hooks.checkpoint import CheckpointHook
from selfsup.engine.hooks.collapse import CollapseHook
from selfsup.engine.hooks.logger import LoggerHook
from selfsup.engine.hooks.monitor import MonitorHook
from selfsup.engine.hooks.sample_views import SampleViewsHook

__all__ = [
    'CheckpointHook',
    'CollapseHook',
    'LoggerHook',
    'MonitorHook',
    'SampleViewsHook',
]
