"""Converts MMEngine's `paramwise_cfg` to `ParamRule` settings, by MMEngine's rules.

MMEngine's own constructor cannot apply them, because it crashes on Python 3.14.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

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
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    _check(cfg, list(trained))
    custom_keys = cfg.get('custom_keys', {})
    longest_first = sorted(sorted(custom_keys), key=len, reverse=True)
    settings = {}
    for name, parameter in trained.items():
        path, _, leaf = name.rpartition('.')
        if key := next((k for k in longest_first if k in f'{path}.{leaf}'), None):
            settings[name] = values = dict(custom_keys[key])
            if 'lars_exclude' in values:
                values['adapt'] = not values.pop('lars_exclude')
        else:
            settings[name] = _by_kind(cfg, model.get_submodule(path), leaf, parameter)
    return settings


def _by_kind(
    cfg: Mapping[str, Any], layer: nn.Module, name: str, parameter: Tensor
) -> dict[str, Any]:
    """Return the multipliers of the parameter `name` of `layer`, by its kind.

    A multiplier of 1 is left out, so that it does not override `param_rules`.
    """
    is_norm = isinstance(layer, _NormBase | nn.GroupNorm | nn.LayerNorm)
    kinds = dict(  # The first one that applies and is set counts.
        norm_decay_mult=is_norm,
        bias_decay_mult=name == 'bias',
        dwconv_decay_mult=isinstance(layer, nn.Conv2d)
        and layer.in_channels == layer.groups,
        flat_decay_mult=parameter.ndim == 1,
    )
    decays = (cfg.get(key) for key, applies in kinds.items() if applies)
    multipliers = dict(
        lr_mult=cfg.get('bias_lr_mult') if name == 'bias' and not is_norm else None,
        decay_mult=next((decay for decay in decays if decay is not None), None),
    )
    return {k: value for k, value in multipliers.items() if value not in (None, 1)}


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
