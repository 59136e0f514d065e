"""Builds parameter groups, which hold only multipliers and flags."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from selfsup.distributed.fsdp import full_tensor
from selfsup.engine.optim.paramwise import paramwise_settings
from selfsup.errors import UserError, check_flag, check_range, construct

_DEFAULTS = dict(
    lr_mult=1.0, decay_mult=1.0, clip=True, adapt=True, fixed_lr=False, frozen_epochs=0
)


@dataclass(frozen=True)
class ParamRule:
    """Settings for the parameters that match. Later rules override earlier ones.

    Attributes:
        name: Match this parameter, or all parameters of a module such as 'online.neck'.
        max_ndim: Match parameters with at most this many dimensions. 1 selects biases
            and norm layers.
        lr_mult: The multiplier of the learning rate.
        lr_by_rms: Also multiply the rate by the median RMS of the matching matrices at
            the start. Adam's steps do not grow with the weights, whose size differs
            tenfold between published networks.
        decay_mult: The multiplier of the weight decay.
        clip: Whether gradient clipping applies to them.
        adapt: Whether LARS adapts their learning rate.
        fixed_lr: Ignore the schedule, and keep the peak learning rate (scaled for the
            batch size).
        frozen_epochs: Freeze them for this many epochs at the start, but for at most a
            tenth of the run.
    """

    name: str | None = None
    max_ndim: int | None = None
    lr_mult: float | None = None
    lr_by_rms: bool = False
    decay_mult: float | None = None
    clip: bool | None = None
    adapt: bool | None = None
    fixed_lr: bool | None = None
    frozen_epochs: float | None = None

    def __post_init__(self) -> None:
        check_flag('lr_by_rms', self.lr_by_rms)
        for key, value in self.settings().items():
            if isinstance(_DEFAULTS[key], bool):
                check_flag(key, value)
            else:
                check_range(key, value, 0, math.inf)

    def settings(self) -> dict[str, Any]:
        """Return the settings that this rule sets, without those left at None."""
        return {k: getattr(self, k) for k in _DEFAULTS if getattr(self, k) is not None}

    def matches(self, name: str, parameter: Tensor) -> bool:
        """Return whether the rule applies to the parameter called `name`."""
        if self.max_ndim is not None and parameter.ndim > self.max_ndim:
            return False
        return self.name is None or f'{name}.'.startswith(f'{self.name}.')


def param_groups(
    model: Any,
    rules: Sequence[Mapping[str, Any]],
    layer_decay: float = 1.0,
    paramwise_cfg: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Group the trainable parameters by their settings.

    Parameters with equal settings share a group, so that fused kernels can update them
    together.

    Args:
        rules: The options of each `ParamRule`.
        layer_decay: The learning rate is multiplied by this once for each layer above
            the parameter.
        paramwise_cfg: As in MMEngine. It overrides `rules`.
    """
    trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
    settings = {name: dict(_DEFAULTS) for name in trained}
    for options in rules:
        rule = construct(ParamRule, options, 'param_rules')
        matched = [name for name in trained if rule.matches(name, trained[name])]
        # A rule for the backbone is allowed to match nothing if the backbone is frozen.
        frozen = getattr(model, 'frozen', False) and str(rule.name).startswith('online')
        if not (matched or frozen):
            modules = sorted({'.'.join(name.split('.')[:2]) for name in trained})
            raise UserError(
                f'The rule {dict(options)} matches no trained parameter. Parameter '
                f'names start with: {", ".join(modules)}.'
            )
        values = rule.settings()
        if rule.lr_by_rms and matched:
            rms = _median_rms([trained[name] for name in matched])
            values['lr_mult'] = values.get('lr_mult', 1.0) * rms
        for name in matched:
            settings[name].update(values)
    for name, values in paramwise_settings(model, paramwise_cfg or {}).items():
        settings[name].update(construct(ParamRule, values, 'paramwise_cfg').settings())
    if layer_decay != 1:
        for name, count in model.layer_decay_depths().items():
            if name in settings:
                settings[name]['lr_mult'] *= layer_decay**count
    groups: dict[tuple, dict[str, Any]] = {}
    for name, values in settings.items():
        group = groups.setdefault(tuple(values.values()), {**values, 'params': []})
        group['params'].append(trained[name])
    return list(groups.values())


def _median_rms(parameters: Sequence[Tensor]) -> float:
    matrices = [full_tensor(each.detach()) for each in parameters if each.ndim > 1]
    if not matrices:
        raise UserError('lr_by_rms needs a rule that matches some weight matrices.')
    return statistics.median(float(each.square().mean().sqrt()) for each in matrices)
