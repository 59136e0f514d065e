"""The registries of scope `selfsup`. MMEngine finds a scope by this file's name."""

from collections.abc import Callable, Mapping
from typing import Any

from mmengine import registry as root
from mmengine.registry import DefaultScope, Registry

from selfsup.environment import prepare_mmpretrain
from selfsup.errors import UserError, construct, suggest


def find_component(registry: Registry, name: object) -> Callable[..., Any]:
    """Return what `name` stands for in `registry`, or say what is on offer."""
    if str(name).startswith('mmpretrain.'):
        prepare_mmpretrain()
    try:
        component = registry.get(name)
    except (ImportError, RuntimeError, TypeError):
        component = None
    if not callable(component):
        known = {**registry.parent.module_dict, **registry.module_dict}
        offer = suggest(name, known, usual=registry.module_dict)
        raise UserError(
            f'No {registry.name} is registered as {name!r}. {offer} '
            'For a component of your own, name its module in custom_imports or '
            'pass --import MODULE.'
        )
    return component


def _build(
    cfg: Any, registry: Registry, default_args: Mapping[str, Any] | None = None
) -> Any:
    """Build a config dict. A component that is already built passes through."""
    if cfg is None or isinstance(cfg, str | int | float | list | tuple):
        raise UserError(f'A {registry.name} is a dict(type=...), not {cfg!r}.')
    if not isinstance(cfg, Mapping):
        return cfg
    options = {**(default_args or {}), **cfg}
    if 'type' not in options:
        raise UserError(f"The {registry.name} {dict(cfg)} needs a 'type'.")
    name = options.pop('type')
    component = find_component(registry, name)
    # mmpretrain's components look their own parts up in the default scope.
    scope = 'mmpretrain' if name.startswith('mmpretrain.') else None
    with DefaultScope.overwrite_default_scope(scope):
        return construct(component, options, name)


def _child(parent: Registry, *locations: str) -> Registry:
    return Registry(
        parent.name, _build, parent, scope='selfsup', locations=list(locations)
    )


MODELS = _child(
    root.MODELS,
    'selfsup.models.backbones',
    'selfsup.models.necks',
    'selfsup.models.heads',
    'selfsup.models.algorithms',
)
DATASETS = _child(root.DATASETS, 'selfsup.datasets')
DATA_SAMPLERS = _child(root.DATA_SAMPLERS, 'selfsup.datasets')
TRANSFORMS = _child(root.TRANSFORMS, 'selfsup.transforms')
OPTIMIZERS = _child(root.OPTIMIZERS, 'selfsup.engine.optim')
HOOKS = _child(root.HOOKS, 'selfsup.engine.hooks')
VISUALIZERS = _child(root.VISUALIZERS, 'mmengine.visualization')
VISBACKENDS = _child(root.VISBACKENDS, 'mmengine.visualization')
