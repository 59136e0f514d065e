"""Builds the hooks of a config, replacing the MMEngine hooks that cannot work here."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine import hooks as mmengine_hooks
from mmengine.hooks import Hook

from selfsup.engine.optim.schedulers import is_scheduler_list
from selfsup.errors import UserError, check_instance
from selfsup.registry import HOOKS, find_component

# These are skipped, because the engine already does their work.
_BUILT_IN = (
    mmengine_hooks.DistSamplerSeedHook,
    mmengine_hooks.IterTimerHook,
    mmengine_hooks.RuntimeInfoHook,
    mmengine_hooks.SyncBuffersHook,
)
# These would break resuming. selfsup has hooks with the same names and options.
_REPLACED = (
    mmengine_hooks.CheckpointHook,
    mmengine_hooks.EarlyStoppingHook,
    mmengine_hooks.EMAHook,
)
# Two of either would delete each other's checkpoints, or ignore each other's options.
_ONLY_ONE = {'CheckpointHook': 'checkpoint', 'MonitorHook': 'monitor'}
_UNSUPPORTED = {
    mmengine_hooks.NaiveVisualizationHook: 'Each run saves its views in views.jpg.',
    mmengine_hooks.PrepareTTAHook: 'There is no test-time augmentation.',
    mmengine_hooks.ParamSchedulerHook: (
        'The engine applies param_scheduler itself, once per optimizer step.'
    ),
}


def build_hooks(cfg: Mapping[str, Any]) -> list[Hook]:
    """Build the hooks in a config's `default_hooks` and `custom_hooks`."""
    configs = [*cfg['default_hooks'].values(), *(cfg.get('custom_hooks') or ())]
    if any(view.get('from_neighbour') for view in cfg.get('views', {}).values()):
        configs.append(dict(cfg.get('neighbours') or {}, type='NeighbourHook'))
    has_schedulers = is_scheduler_list(cfg.get('param_scheduler'))
    built = [build_hook(each, has_schedulers) for each in configs if each is not None]
    hooks = [HOOKS.build(dict(type='MessageHubHook')), *filter(None, built)]
    has_mmengine_logger = any(isinstance(h, mmengine_hooks.LoggerHook) for h in hooks)
    if cfg.get('log_processor') and not has_mmengine_logger:
        raise UserError(
            "Only MMEngine's own logger reads log_processor. Remove it, or set "
            "default_hooks.logger=dict(type='mmengine.LoggerHook')."
        )
    return hooks


def build_hook(cfg: Any, has_schedulers: bool = False) -> Hook | None:
    """Build one hook, or return None if the engine already does its work.

    Args:
        has_schedulers: Whether `param_scheduler` holds MMEngine schedulers. If so, a
            `ParamSchedulerHook` is skipped instead of rejected.
    """
    if not isinstance(cfg, Mapping):
        return HOOKS.build(cfg)  # The runner checks it on registration.
    hook_type = find_component(HOOKS, cfg.get('type'))
    if hook_type in _BUILT_IN or (
        hook_type is mmengine_hooks.ParamSchedulerHook and has_schedulers
    ):
        return None
    options = {key: value for key, value in cfg.items() if key != 'priority'}
    hook = HOOKS.build(
        dict(options, type=hook_type.__name__ if hook_type in _REPLACED else hook_type)
    )
    check_instance(hook, Hook, 'mmengine.hooks')
    hook.priority = cfg.get('priority', hook.priority)
    return hook


def check_hook(hook: Hook, registered: Sequence[Hook]) -> None:
    """Raise `UserError` for an unsupported MMEngine hook or a subclass of one."""
    name = type(hook).__name__
    for hook_type, reason in _UNSUPPORTED.items():
        if isinstance(hook, hook_type):
            raise UserError(f'{name} is not supported. {reason} Remove the hook.')
    for hook_type in _REPLACED:
        if isinstance(hook, hook_type) and not isinstance(
            hook, HOOKS.get(hook_type.__name__)
        ):
            raise UserError(
                f"{name} is MMEngine's {hook_type.__name__} or derives from it, which "
                'would break resuming. Use '
                f'selfsup.engine.hooks.{hook_type.__name__}, or '
                f"dict(type='{hook_type.__name__}')."
            )
    for kind_name, key in _ONLY_ONE.items():
        kind = HOOKS.get(kind_name)
        if isinstance(hook, kind) and any(isinstance(x, kind) for x in registered):
            raise UserError(
                f'A run takes one {kind_name}. Set default_hooks.{key} instead of '
                'adding another.'
            )
