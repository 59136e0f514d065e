"""Schedules for the optimizer's settings, as functions of training progress.

`param_scheduler` is either a dict of factor schedules or a list of MMEngine schedulers.
Both give one value per setting and update. Each parameter group then applies its own
multipliers, so a group without weight decay never gets any.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from mmengine.optim import ReduceOnPlateauParamScheduler

from selfsup.errors import UserError, check_choice
from selfsup.ops.schedules import Progress, Schedule, ScheduleLike, as_schedule
from selfsup.registry import PARAM_SCHEDULERS, find_component

_SCHEDULED = ('lr', 'weight_decay')


class FactorSchedules:
    """A `param_scheduler` dict: a `Schedule` of multipliers for each setting.

    Args:
        cfg: The schedules of `lr` and `weight_decay`. A missing one is constant.
        base: The optimizer's settings, with `lr` scaled for the batch size.
        warms_up: If False, the learning rate warm-up is removed.
    """

    def __init__(
        self, cfg: Mapping[str, ScheduleLike], base: Mapping[str, Any], warms_up: bool
    ) -> None:
        for key in cfg:
            check_choice('param_scheduler key', key, _SCHEDULED)
        self.base = base
        self.schedules = {
            key: as_schedule(f'param_scheduler.{key}', cfg.get(key, 1.0))
            for key in _SCHEDULED
        }
        if not warms_up:
            lr = replace(self.schedules['lr'], warmup_epochs=0, warmup_share=0)
            self.schedules['lr'] = lr

    def __call__(self, progress: Progress) -> dict[str, Any]:
        """Return the settings for the next update."""
        return {k: self.base[k] * self.schedules[k](progress) for k in _SCHEDULED}

    @property
    def lr(self) -> Schedule:
        """The learning rate's schedule, which holds the warm-up."""
        return self.schedules['lr']


class _Settings(torch.optim.Optimizer):
    """A dummy optimizer whose settings MMEngine's schedulers change."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__([torch.empty(0)], dict(settings))

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Do nothing. The schedulers only count the calls."""


class MMEngineSchedulers:
    """A `param_scheduler` list of MMEngine schedulers.

    One scheduler iteration is one optimizer update. No state is saved: a resumed run
    replays the schedulers from the start.

    Args:
        cfgs: The config of each scheduler.
        base: The optimizer's settings, with `lr` scaled for the batch size.
        start: The progress at the start of the run, which holds the run's length.
    """

    def __init__(
        self, cfgs: Sequence[Any], base: Mapping[str, Any], start: Progress
    ) -> None:
        self._settings, self._updates = _Settings(base), 0
        self.schedulers = [self._build(cfg, start) for cfg in cfgs]
        self._keys = [*_SCHEDULED]
        for each in self.schedulers:
            key = 'betas' if getattr(each, 'use_betas', False) else each.param_name
            if key not in self._keys:
                self._keys.append(key)

    def _build(self, cfg: Any, start: Progress) -> Any:
        if not isinstance(cfg, Mapping):
            raise UserError(f'A param_scheduler must be a dict(type=...), not {cfg!r}.')
        kind: Any = find_component(PARAM_SCHEDULERS, cfg.get('type'))
        if issubclass(kind, ReduceOnPlateauParamScheduler):
            raise UserError(
                f'{kind.__name__} is not supported: a schedule must depend only on the '
                'step, so that a resumed run equals an uninterrupted one. Use another '
                'scheduler.'
            )
        epochs = math.ceil(start.total / start.per_epoch)
        defaults = dict(
            optimizer=self._settings,
            epoch_length=start.per_epoch,
            end=epochs if cfg.get('by_epoch', True) else start.total,
        )
        try:
            return PARAM_SCHEDULERS.build(dict(cfg, type=kind), default_args=defaults)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise UserError(f'param_scheduler: {kind.__name__}: {error}') from error

    def __call__(self, progress: Progress) -> dict[str, Any]:
        """Return the settings for the next update. `progress` must never decrease."""
        while self._updates < progress.updates:
            self._updates += 1
            self._settings.step()
            self._step(by_epoch=False)
            if self._updates % progress.per_epoch == 0:
                self._step(by_epoch=True)
        return {key: self._settings.param_groups[0][key] for key in self._keys}

    def _step(self, by_epoch: bool) -> None:
        for scheduler in self.schedulers:
            if scheduler.by_epoch == by_epoch:
                scheduler.step()

    @property
    def lr(self) -> Schedule:
        """A schedule with no warm-up, since a list does not say which part that is."""
        return Schedule()


def is_scheduler_list(cfg: Any) -> bool:
    """Return whether a `param_scheduler` config holds MMEngine schedulers."""
    return isinstance(cfg, list | tuple) or (isinstance(cfg, Mapping) and 'type' in cfg)


def build_schedules(
    cfg: Any, base: Mapping[str, Any], start: Progress, warms_up: bool
) -> FactorSchedules | MMEngineSchedulers:
    """Build the schedules of a `param_scheduler` config, in either form.

    Args:
        base: The optimizer's settings, with `lr` scaled for the batch size.
        start: The progress at the start of the run, which holds the run's length.
        warms_up: If False, the dict form gets no learning rate warm-up.
    """
    if not is_scheduler_list(cfg):
        if not isinstance(cfg or {}, Mapping):
            raise UserError(f'param_scheduler must be a dict or a list, not {cfg!r}.')
        return FactorSchedules(cfg or {}, base, warms_up)
    if isinstance(cfg, Mapping) and cfg.keys() & _SCHEDULED:
        raise UserError(
            'param_scheduler has both a type and inherited schedules. Write it as a '
            'list, which replaces them.'
        )
    return MMEngineSchedulers([cfg] if isinstance(cfg, Mapping) else cfg, base, start)
