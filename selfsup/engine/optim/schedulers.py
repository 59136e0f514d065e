"""The optimizer's settings as functions of a run's progress, in two spellings.

Both give one value for each setting and update. The parameter groups then apply their
multipliers, so a group without weight decay stays without it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from mmengine.optim import ReduceOnPlateauParamScheduler

from selfsup.errors import UserError, check_choice
from selfsup.ops.schedules import Progress, ScheduleLike, as_schedule
from selfsup.registry import PARAM_SCHEDULERS, find_component

_SCHEDULED = ('lr', 'weight_decay')


class FactorSchedules:
    """A `param_scheduler` dict, with a `Schedule` of factors for each setting.

    Args:
        base: The optimizer's settings, with `lr` scaled for the batch size.
        warms_up: False removes the learning rate's warm-up.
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

    def warmup_epochs(self, progress: Progress) -> float:
        """Return the warm-up that the config asks for, before any cap."""
        return self.schedules['lr'].warmup(progress)


class _Settings(torch.optim.Optimizer):
    """An optimizer without weights, for MMEngine's schedulers to write to."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__([torch.empty(0)], dict(settings))

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Do nothing. The schedulers count the calls."""


class MMEngineSchedulers:
    """A `param_scheduler` list of MMEngine's schedulers.

    An iteration is one update. They have no state to save: a resumed run steps them
    from the start.

    Args:
        base: The optimizer's settings, with `lr` scaled for the batch size.
        start: The progress at the start of the run, which gives its length.
    """

    def __init__(
        self, cfgs: Sequence[Any], base: Mapping[str, Any], start: Progress
    ) -> None:
        self._settings, self._updates = _Settings(base), 0
        self.schedulers = [self._build(cfg, start) for cfg in cfgs]
        self._keys = [*_SCHEDULED]
        for each in self.schedulers:
            key = 'betas' if getattr(each, 'use_betas', False) else each.param_name
            self._keys += [] if key in self._keys else [key]

    def _build(self, cfg: Any, start: Progress) -> Any:
        if not isinstance(cfg, Mapping):
            raise UserError(f'A param_scheduler must be a dict(type=...), not {cfg!r}.')
        kind: Any = find_component(PARAM_SCHEDULERS, cfg.get('type'))
        if issubclass(kind, ReduceOnPlateauParamScheduler):
            raise UserError(
                f'{kind.__name__} is not supported: a schedule must depend only on the '
                'step, so that a resumed run equals an unbroken one.'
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
        """Return the settings for the next update. Progress must not go back."""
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

    def warmup_epochs(self, progress: Progress) -> float:
        """Return 0, because a list does not declare which part is a warm-up."""
        return 0.0


def is_scheduler_list(cfg: Any) -> bool:
    """Tell whether a `param_scheduler` holds MMEngine's schedulers."""
    return isinstance(cfg, list | tuple) or (isinstance(cfg, Mapping) and 'type' in cfg)


def build_schedules(
    cfg: Any, base: Mapping[str, Any], start: Progress, warms_up: bool
) -> FactorSchedules | MMEngineSchedulers:
    """Build a config's `param_scheduler`."""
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
