"""Building a config's hooks, with ours in place of those of MMEngine that need it."""

from collections.abc import Mapping
from typing import Any

from mmengine import hooks as stock
from mmengine.hooks import Hook

from selfsup.engine.optim.schedulers import is_scheduler_list
from selfsup.errors import UserError, check_instance
from selfsup.registry import HOOKS, find_component

# The engine does their work itself.
_BUILT_IN = (
    stock.DistSamplerSeedHook,
    stock.IterTimerHook,
    stock.RuntimeInfoHook,
    stock.SyncBuffersHook,
)
# MMEngine's would break resuming. Ours have the same names and options.
_REPLACED = (stock.CheckpointHook, stock.EarlyStoppingHook, stock.EMAHook)
_UNSUPPORTED = {
    stock.NaiveVisualizationHook: 'Each run saves its views in views.jpg.',
    stock.PrepareTTAHook: 'There is no test-time augmentation.',
    stock.ParamSchedulerHook: (
        'The engine applies param_scheduler itself, once for each update.'
    ),
}


def build_hooks(cfg: Mapping[str, Any]) -> list[Hook]:
    """Return the hooks of a config's `default_hooks` and `custom_hooks`."""
    configs = [*cfg['default_hooks'].values(), *(cfg.get('custom_hooks') or ())]
    has_schedulers = is_scheduler_list(cfg.get('param_scheduler'))
    built = [build_hook(each, has_schedulers) for each in configs if each is not None]
    hooks = [HOOKS.build(dict(type='MessageHubHook')), *filter(None, built)]
    if cfg.get('log_processor') and not any(
        isinstance(h, stock.LoggerHook) for h in hooks
    ):
        raise UserError(
            "Only MMEngine's own logger reads log_processor. Remove it, or set "
            "default_hooks.logger=dict(type='mmengine.LoggerHook')."
        )
    return hooks


def build_hook(cfg: Any, has_schedulers: bool = False) -> Hook | None:
    """Build one hook. Return None if the engine does its work already."""
    if not isinstance(cfg, Mapping):
        return HOOKS.build(cfg)  # The runner checks it as it registers it.
    kind = find_component(HOOKS, cfg.get('type'))
    if kind in _BUILT_IN or (kind is stock.ParamSchedulerHook and has_schedulers):
        return None
    options = {key: value for key, value in cfg.items() if key != 'priority'}
    hook = HOOKS.build(dict(options, type=kind.__name__ if kind in _REPLACED else kind))
    check_instance(hook, Hook, 'mmengine.hooks')
    hook.priority = cfg.get('priority', hook.priority)
    return hook


def check_hook(hook: Hook) -> None:
    """Refuse one of MMEngine's hooks, or a subclass, that cannot work here."""
    name = type(hook).__name__
    for kind, reason in _UNSUPPORTED.items():
        if isinstance(hook, kind):
            raise UserError(f'{name} is not supported. {reason} Remove the hook.')
    for kind in _REPLACED:
        if isinstance(hook, kind) and not isinstance(hook, HOOKS.get(kind.__name__)):
            raise UserError(
                f"{name} is MMEngine's {kind.__name__} or derives from it, which would "
                f'break resuming. Use selfsup.engine.hooks.{kind.__name__}, or '
                f"dict(type='{kind.__name__}')."
            )
