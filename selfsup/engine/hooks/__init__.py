"""What a run does beside learning."""

from selfsup.engine.hooks.checkpoint import CheckpointHook
from selfsup.engine.hooks.logger import LoggerHook

__all__ = ['CheckpointHook', 'LoggerHook']
