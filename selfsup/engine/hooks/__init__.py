"""Hooks for checkpoints, logging, validation and other work around the steps."""

from selfsup.engine.hooks.blend import BlendHook
from selfsup.engine.hooks.checkpoint import CheckpointHook
from selfsup.engine.hooks.collapse import CollapseHook
from selfsup.engine.hooks.early_stopping import EarlyStoppingHook
from selfsup.engine.hooks.ema import EMAHook
from selfsup.engine.hooks.logger import LoggerHook
from selfsup.engine.hooks.message_hub import MessageHubHook
from selfsup.engine.hooks.monitor import MonitorHook
from selfsup.engine.hooks.neighbours import NeighbourHook
from selfsup.engine.hooks.sample_views import SampleViewsHook

__all__ = [
    'BlendHook',
    'CheckpointHook',
    'CollapseHook',
    'EMAHook',
    'EarlyStoppingHook',
    'LoggerHook',
    'MessageHubHook',
    'MonitorHook',
    'NeighbourHook',
    'SampleViewsHook',
]
