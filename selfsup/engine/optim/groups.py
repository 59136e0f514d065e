"""Sorting parameters into groups that carry only multipliers and switches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from selfsup.engine.optim.paramwise import paramwise_settings
from selfsup.errors import UserError, check_flag, check_range, construct

_DEFAULTS = dict(
    lr_mult=1.0, decay_mult=1.0, clip=True, adapt=True, fixed_lr=False, frozen_epochs=0
)


@dataclass(frozen=True)
class ParamRule:
    """Settings for the parameters that match. Later rules override earlier ones.

    Attributes:
        name: Match this parameter, or those of this module, such as 'online.neck'.
        max_ndim: Match those with at most so many axes: 1 is biases and norms.
        clip: Whether they take part in gradient clipping.
        adapt: Whether LARS adapts their rate.
        fixed_lr: Keep the peak learning rate, scaled for the batch, throughout.
        frozen_epochs: Leave them as they are at first, for at most a tenth of the run.
    """

    name: str | None = None
    max_ndim: int | None = None
    lr_mult: float | None = None
    decay_mult: float | None = None
    clip: bool | None = None
    adapt: bool | None = None
    fixed_lr: bool | None = None
    frozen_epochs: float | None = None

    def __post_init__(self) -> None:
        for key, value in self.settings().items():
            if isinstance(_DEFAULTS[key], bool):
                check_flag(key, value)
            else:
                check_range(key, value, 0, math.inf)

    def settings(self) -> dict[str, Any]:
        return {k: getattr(self, k) for k in _DEFAULTS if getattr(self, k) is not None}

    def matches(self, name: str, parameter: Tensor) -> bool:
        if self.max_ndim is not None and parameter.ndim > self.max_ndim:
            return False
        return self.name is None or f'{name}.'.startswith(f'{self.name}.')


def param_groups(
    model: Any,
    rules: Sequence[Mapping[str, Any]],
    layer_decay: float = 1.0,
    paramwise_cfg: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Return one group for each distinct set of settings, so that kernels fuse."""
    trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
    settings = {name: dict(_DEFAULTS) for name in trained}
    for options in rules:
        rule = construct(ParamRule, options, 'param_rules')
        matched = [name for name in trained if rule.matches(name, trained[name])]
        # A config's rule for the backbone may stay when that is frozen.
        idle = getattr(model, 'frozen', False) and str(rule.name).startswith('online')
        if not (matched or idle):
            modules = sorted({'.'.join(name.split('.')[:2]) for name in trained})
            raise UserError(
                f'The rule {dict(options)} matches no trained parameter. Their names '
                f'start with: {", ".join(modules)}.'
            )
        for name in matched:
            settings[name].update(rule.settings())
    for name, own in paramwise_settings(model, paramwise_cfg or {}).items():
        settings[name].update(construct(ParamRule, own, 'paramwise_cfg').settings())
    if layer_decay != 1:
        for name, count in model.layers_above().items():
            if name in settings:
                settings[name]['lr_mult'] *= layer_decay**count
    groups: dict[tuple, dict[str, Any]] = {}
    for name, own in settings.items():
        group = groups.setdefault(tuple(own.values()), {**own, 'params': []})
        group['params'].append(trained[name])
    return list(groups.values())
