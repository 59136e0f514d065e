"""Builds the logger and the visualizer for one launch of a run."""

import logging
import sys
import uuid
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.visualization import Visualizer

from selfsup.config import StoredConfig, values_of
from selfsup.distributed.console import printable
from selfsup.errors import UserError, check_choice, one_line
from selfsup.registry import VISBACKENDS, VISUALIZERS, find_component

_LEVELS = ('DEBUG', 'INFO', 'WARNING', 'ERROR', 'CRITICAL')


def unique_name(name: str) -> str:
    """Add a random suffix, because MMEngine caches loggers and visualizers by name."""
    return f'{name}_{uuid.uuid4().hex[:8]}'


def check_log_settings(cfg: Config) -> None:
    """Raise `UserError` for an unknown log level or backend, without writing files."""
    if not isinstance(level := cfg.get('log_level', 'INFO'), int):
        check_choice('log_level', level, _LEVELS)
    visualizer = cfg.get('visualizer') or {}
    find_component(VISUALIZERS, visualizer.get('type', 'Visualizer'))
    for backend in visualizer.get('vis_backends') or []:
        find_component(VISBACKENDS, backend.get('type'))


def build_logger(name: str, file: Path, level: int | str) -> MMLogger:
    """Build a logger that writes to `file` and, in a shorter format, to the console."""
    logger = MMLogger.get_instance(
        unique_name(name), log_file=str(file), log_level=level, file_mode='a'
    )
    logger.addFilter(_escape_file_names)
    console = logger.handlers[0]
    console.setFormatter(_ConsoleFormatter())
    if console.level > logging.DEBUG:
        console.addFilter(lambda record: getattr(record, 'console', None) != '')
    console.setStream(_CurrentStdout())
    return logger


def on_console(text: str) -> dict[str, Any]:
    """Return the logging arguments that give the console `text`, or nothing for ''.

    The log file gets the whole message. At level DEBUG, no message is hidden.
    """
    return dict(extra=dict(console=text))


class _ConsoleFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = getattr(record, 'console', None) or record.getMessage()
        return f'{self.formatTime(record, "%H:%M:%S")} {text}'


def build_visualizer(name: str, folder: str, cfg: Config) -> Visualizer:
    """Build the config's `visualizer`, and record the config with it."""
    defaults = dict(type='Visualizer', name=unique_name(name), save_dir=folder)
    try:
        visualizer = VISUALIZERS.build(
            values_of(cfg).get('visualizer') or {}, default_args=defaults
        )
        visualizer.add_config(StoredConfig.of(cfg))
    except ImportError as error:
        raise UserError(
            f'A backend of the visualizer is missing: {one_line(error)}'
        ) from error
    return visualizer


def _escape_file_names(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


class _CurrentStdout:
    """Forwards to the current `sys.stdout`, which the progress bar replaces."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)
