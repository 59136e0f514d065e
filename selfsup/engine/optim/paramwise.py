"""Converts MMEngine's `paramwise_cfg` to `ParamRule` settings, by MMEngine's rules."""

from collections.abc import Mapping
from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn

from selfsup.errors import UserError, check_choice

_MULTIPLIERS = (
    'bias_decay_mult',
    'bias_lr_mult',
    'dwconv_decay_mult',
    'flat_decay_mult',
    'norm_decay_mult',
)
_CUSTOM_SETTINGS = ('lr_mult', 'decay_mult', 'lars_exclude')


def paramwise_settings(
    model: nn.Module, cfg: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return the `ParamRule` settings of each trainable parameter, by name."""
    if not cfg:
        return {}
    names = {p: name for name, p in model.named_parameters() if p.requires_grad}
    _check(cfg, list(names.values()))
    # With lr and weight decay set to 1, each group's values equal its multipliers.
    unit = dict(optimizer=dict(type='SGD', lr=1.0, weight_decay=1.0))
    groups: list[dict[str, Any]] = []
    DefaultOptimWrapperConstructor(unit, dict(cfg)).add_params(groups, model)
    return {
        names[parameter]: _settings_of(group)
        for group in groups
        if (parameter := group['params'][0]) in names
    }


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Convert an MMEngine parameter group to `ParamRule` settings.

    An implicit multiplier of 1 is left out, so that it does not override `param_rules`.
    """
    settings = {
        multiplier: group[key]
        for multiplier, key in (('lr_mult', 'lr'), ('decay_mult', 'weight_decay'))
        if multiplier in group or group.get(key, 1) != 1
    }
    if 'lars_exclude' in group:
        settings['adapt'] = not group['lars_exclude']
    return settings


def _check(cfg: Mapping[str, Any], names: list[str]) -> None:
    for key in cfg:
        check_choice(
            'key of paramwise_cfg',
            key,
            ['custom_keys', 'bypass_duplicate', *_MULTIPLIERS],
        )
    for pattern, settings in cfg.get('custom_keys', {}).items():
        for key in settings:
            check_choice(f'setting of custom_keys[{pattern!r}]', key, _CUSTOM_SETTINGS)
        if not any(pattern in name for name in names):
            modules = sorted({'.'.join(name.split('.')[:2]) for name in names})
            raise UserError(
                f'paramwise_cfg.custom_keys[{pattern!r}] matches no trained parameter. '
                f'Parameter names start with: {", ".join(modules)}.'
            )
